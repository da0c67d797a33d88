"""Long prompts in chunked prefill, with room for everything, to see which pages get stored."""

from collections.abc import Iterator
from typing import Any, ClassVar

from kvconform.cases.actions import Action, Reset, Step, Submit
from kvconform.core.setups import EngineSetup
from kvconform.search.generators.engine_actions import STEPS_TO_STORE
from kvconform.search.generators.lifecycle import LifecycleGenerator


class StoresGenerator(LifecycleGenerator):
    suite = "stores"
    length = 14
    always: ClassVar[dict[str, float]] = {"submit": 2, "step": 5, "append": 8}
    sometimes: ClassVar[dict[str, float]] = {"abort": 2, "reset": 1, "hold": 0.5}
    # With drafts, few rules can say what the tier should have got.
    rarity: ClassVar[dict[str, int]] = LifecycleGenerator.rarity | {
        "lazy": 6,
        "drafts with match_unit": 5,
        "drafts with a window": 3,  # they change which of its chunks must be stored
    }

    def groups(self) -> list[dict[str, Any]]:
        if self.can("state") and self.chance(4):
            return self.state_groups()
        if not self.can("hybrid") or self.chance(3):
            return super().groups()
        # Only a window that is shorter than the larger block leaves chunks not worth storing.
        return [{"block_size": self.pick((16, 32, 8))}, self.window_group()]

    def setup(self) -> dict[str, Any]:
        groups = self.groups()
        setup: dict[str, Any] = {
            "groups": groups,
            "max_model_len": max(self.pick((64, 96)), 3 * groups[0]["block_size"]),
            "token_budget": self.rng.integer(6, 48),
            "async_scheduling": self.chance(2),
            **self.options(),
        }
        if setup.get("lazy"):  # it stores nothing until the device runs out of blocks
            return setup | {"groups": [self.full_group()], "spare_blocks": 0}
        # A block beside states may be stored twice: in part, and then whole.
        has_states = any("state" in group for group in setup["groups"])
        return setup | {"host_blocks": 1024} if has_states else setup

    def prompt_length(self, setup: EngineSetup) -> int:
        tokens = super().prompt_length(setup)
        if setup.match_unit and not self.chance(4):  # so that its last hit ends within a block
            past_an_edge = self.pick((setup.match_unit + 1, setup.largest_block))
            tokens += past_an_edge - tokens % setup.largest_block
        return min(tokens, setup.max_model_len - 1)

    def output_length(self, setup: EngineSetup) -> int:
        # Output would fill a prompt's partial block, which is then stored as any other.
        return 1 if setup.match_unit and self.chance(2) else super().output_length(setup)

    def _first_request(self, setup: EngineSetup) -> Submit:
        """Mostly of over two segments, since a shorter prompt leaves the rules little to judge."""
        request, least = self.submit(), 2 * setup.alignment + 1
        if request.tokens >= least or least >= setup.max_model_len or self.chance(4):
            return request
        # Whole segments are added, so that it ends as far from a boundary as was drawn.
        tokens = least + (request.tokens - least) % setup.alignment
        return request.model_copy(update={"tokens": min(tokens, setup.max_model_len - 1)})

    def short_example(self) -> Iterator[Action]:
        """With drafts, a second prompt that forks from the first would exempt both."""
        return self.opening()

    def opening(self) -> Iterator[Action]:
        setup = self.driver.setup
        for submit in self._back_to_back(setup) if setup.lazy else ():
            yield from (submit, Step(times=STEPS_TO_STORE))
        yield (first := self._first_request(setup))
        if setup.has_state or (setup.kinds != {"full"} and self.chance(2)):
            # Its local hit shows which window, state or partial block the tier should have got.
            yield Step(times=STEPS_TO_STORE)
            # A hit leaves a token to compute. Any more might fill a partial block, and store it.
            goes_on = first.tokens % setup.hit_unit == 0 and not (
                setup.match_unit and self.chance(2)
            )
            tokens = first.tokens + goes_on
            tokens = min(tokens, setup.max_model_len - 1)
            yield self.again(first, tokens=tokens, max_tokens=1)

    def step(self) -> Step:
        return Step(times=self.pick((1, 1, 2, 3, 8)))

    def reset(self) -> Reset:
        return Reset(running=self.chance(3))
