"""Forward passes through prefetch rings of every small size."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from kvconform.core.setups import RingSetup
from kvconform.search.generators.generator import Generator

if TYPE_CHECKING:
    from kvconform.harness.drivers.ring import RingDriver


class RingGenerator(Generator["RingDriver"]):
    driver: "RingDriver"
    suite, length = "ring", 6
    weights: ClassVar[dict[str, float]] = {"forward": 4}
    roles = property(lambda self: ("compute", "load"))

    @staticmethod
    def small_setups() -> Iterator[dict[str, Any]]:
        selections = [(size, count) for size in (1, 2, 3) for count in range(1, size + 1)]
        for (size, count), shapes, modules, step in itertools.product(
            selections, (1, 2), range(1, 9), range(1, 5)
        ):
            ring = {"modules": modules, "prefetch_step": step}
            yield ring | {"group_size": size, "num_in_group": count, "shapes": shapes}

    def sizes(self) -> dict[str, Any]:
        group_size = self.pick((1, 1, 2, 3))
        return {
            "modules": self.rng.integer(1, 10),
            "prefetch_step": self.rng.integer(1, 5),
            "group_size": group_size,
            "num_in_group": self.rng.integer(1, group_size),
            "shapes": self.pick((1, 1, 2, 3)),
        }

    def setup(self, like: dict[str, Any] | None = None) -> dict[str, Any]:
        sizes = dict(like or self.sizes())
        processing = self.pick(("nothing", "nothing", "rewritten", "rebound", "nz"))
        for key, value in (("after_loading", processing), ("without_uva", self.chance(2))):
            needs = RingSetup.model_validate({key: value}).capabilities
            if needs and needs <= set(self.subject.capabilities):
                sizes[key] = value
        return super().setup(sizes)
