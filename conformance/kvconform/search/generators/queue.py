"""Stores and loads through a copy queue whose thread and streams lag."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from kvconform.cases.actions import Action
from kvconform.search.generators.generator import Generator

if TYPE_CHECKING:
    from kvconform.harness.drivers.queue import QueueDriver


class QueueGenerator(Generator["QueueDriver"]):
    driver: "QueueDriver"
    suite, length = "queue", 36
    weights: ClassVar[dict[str, float]] = {"store": 3, "poll": 3, "load": 2, "hold": 2}

    def sizes(self) -> dict[str, Any]:
        return {"device_blocks": self.pick((16, 4, 8)), "host_blocks": self.pick((16, 2, 6))}

    def values_of(self, action: type[Action], key: str) -> Sequence[Any]:
        match key:
            case "job":
                return [self.new_name()]
            case "source":
                return list(self.driver.resident)
            case "blocks":
                return 1, 2, 3
        return super().values_of(action, key)
