"""Long prompts in chunked prefill, with room for everything, to see which pages get stored."""

from collections.abc import Iterator
from typing import Any, ClassVar

from kvconform.cases.actions import Action, Reset, Step
from kvconform.search.generators.lifecycle import STEPS_TO_STORE, LifecycleGenerator


class StoresGenerator(LifecycleGenerator):
    suite = "stores"
    length = 14
    always: ClassVar[dict[str, float]] = {"submit": 2, "step": 5, "append": 8}
    sometimes: ClassVar[dict[str, float]] = {"abort": 2, "reset": 1, "hold": 0.5}

    def groups(self) -> list[dict[str, Any]]:
        if self.can("state") and self.chance(5):
            return self.state_groups()
        if not self.can("hybrid") or self.chance(3):
            return super().groups()
        # Only a window that is shorter than the larger block leaves chunks not worth storing.
        return [{"block_size": self.pick((16, 32, 8))}, self.window_group()]

    def setup(self) -> dict[str, Any]:
        return {
            "groups": self.groups(),
            "max_model_len": self.pick((64, 96)),
            "token_budget": self.rng.integer(6, 48),
            "async_scheduling": self.chance(2),
            **self.options(),
        }

    def opening(self) -> Iterator[Action]:
        yield (first := self.submit())
        if self.driver.setup.kinds != {"full"} and self.chance(2):
            # Its local hit shows which window or state the tier should have got.
            yield Step(times=STEPS_TO_STORE)
            tokens = min(first.tokens + 1, self.driver.setup.max_model_len - 1)
            again = {"request": self.new_name(), "prefix": first.request, "tokens": tokens}
            yield first.model_copy(update=again)

    def step(self) -> Step:
        return Step(times=self.pick((1, 1, 2, 3, 8)))

    def reset(self) -> Reset:
        return Reset(running=self.chance(3))
