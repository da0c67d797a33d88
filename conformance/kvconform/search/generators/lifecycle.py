"""Requests that arrive, share prefixes, are preempted and aborted, in a small and busy engine."""

from collections.abc import Iterator
from typing import Any, ClassVar

from kvconform.cases.actions import (
    Action,
    Hold,
    Reset,
    Step,
    Submit,
)
from kvconform.core.setups import OPTIONS, EngineSetup
from kvconform.search.generators.engine_actions import EngineActionGenerator

STEPS_TO_STORE = 40
_SMALL_TIER = 16
_FEW_SPARE = 2
_USES = 3
_FAULTS_OF_A_LOAD = ("fail_load", "evict", "damage")


class LifecycleGenerator(EngineActionGenerator):
    suite = "lifecycle"
    length = 40
    always: ClassVar[dict[str, float]] = {"submit": 3, "step": 5, "append": 8, "resume": 3}
    sometimes: ClassVar[dict[str, float]] = {
        "abort": 1.5,
        "reset": 2,
        "hold": 1,
        "fail_load": 1,
        "fail_store": 0.5,
        "evict": 0.5,
        "damage": 0.5,
        "restart": 0.2,
        "wait": 1,
        "kill": 0.1,
        "pause": 0.15,
        "sleep": 0.3,
        "stall": 0.4,
        "disconnect": 0.3,
    }

    def setup(self) -> dict[str, Any]:
        setup: dict[str, Any] = {
            "groups": self.groups(),
            "max_model_len": self.pick((48, 32)),
            "spare_blocks": self.pick((0, 0, 2, 6, 32)),
            "host_blocks": self.pick((512, 512, 4, 8, 16)),
            "token_budget": self.pick((32, 16, 7, 48)),
            "max_running": self.pick((4, 4, 2)),
            "async_scheduling": self.chance(2),
            "priority": self.chance(3),
            "on_load_failure": self.pick(("recompute", "recompute", "fail")),
            **self.options(),
        }
        self.is_plain = self.can("host-tier") and self.chance(14)
        if self.is_plain:  # so that the order of eviction shows
            plain = {"groups": [{"block_size": 4}], "host_blocks": 6, "max_model_len": 48}
            plain["spare_blocks"] = 32  # so that the device keeps what the tier has
            return {key: value for key, value in setup.items() if key not in OPTIONS} | plain
        return setup

    def opening(self) -> Iterator[Action]:
        """Often start with prefixes that only the external cache has, so loads come at once."""
        setup = self.driver.setup
        may_fill = self.can("host-tier") and setup.host_blocks <= _SMALL_TIER
        is_tight = setup.spare_blocks <= _FEW_SPARE
        is_lru = may_fill and setup.is_plain_lru and setup.host_segments > 1
        if is_lru and (self.is_plain or self.chance(2)):
            yield from self._under_eviction(setup)
        # Output is stored a step late, and a large tier keeps a bad store until the audit.
        elif is_tight and setup.offload_decode and not may_fill and self.chance(2):
            yield from self._back_to_back(setup)
            yield Step(times=STEPS_TO_STORE)
        elif prompts := self.pick((1, 0, 2, 0, 1)):
            for _ in range(prompts):
                yield self.submit()
            yield Step(times=STEPS_TO_STORE)
            yield Reset()
            if self.driver.requests and self.chance(2):
                yield from self.pick((self._hit_in_both_tiers, self._troubled_load))()
        elif is_tight and self.chance(2):
            yield from self._back_to_back(setup)

    def _back_to_back(self, setup: EngineSetup) -> Iterator[Action]:
        """Each waits for the blocks of the one before, whose last store is then still to come."""
        for _ in range(self.rng.integer(2, 3)):
            blocks = (setup.max_model_len - 1) // setup.alignment
            end = max(setup.alignment * blocks + self.pick((1, 1, 0)), setup.max_model_len // 2)
            output = min(self.pick((2, 1, 2, 3, 6)), end - 1)
            yield Submit(request=self.new_name(), tokens=end - output, max_tokens=output)

    def _under_eviction(self, setup: EngineSetup) -> Iterator[Action]:
        too_long = min((setup.host_segments + 1) * setup.alignment + 1, setup.max_model_len - 1)
        yield from (Submit(request=self.new_name(), tokens=too_long), Step(times=STEPS_TO_STORE))
        # A step in flight would keep the request's blocks on the device through the reset.
        if not setup.async_scheduling and self.chance(2):
            yield from self._preempted_once_evicted(setup)
        yield from (self._one_at_a_time if self.chance(4) else self._pushed_to_the_edge)(setup)

    def _one_at_a_time(self, setup: EngineSetup) -> Iterator[Action]:
        """Prompts of which a few fill the host tier, so that it shows what it evicts."""
        longest = min(setup.max_model_len - 2, setup.host_segments * setup.alignment)
        for _ in range(self.rng.integer(4, 8)):
            earlier = [r.submitted for r in self.driver.requests.values()][-3:]
            again = self.pick(earlier) if earlier and self.chance(2) else None
            tokens = max(setup.alignment, self.rng.integer(1, longest // self.pick((1, 2)))) + 1
            tokens = min(tokens, setup.max_model_len - 1)
            if again and self.chance(2):
                tokens = again.tokens
            name, prefix = self.new_name(), again.request if again else None
            yield Submit(request=name, tokens=tokens, prefix=prefix, max_tokens=self.pick((1, 3)))
            yield Step(times=STEPS_TO_STORE)
            yield Reset(external=self._can_reset_both_tiers and self.chance(12))

    def _filling(
        self, setup: EngineSetup, segments: int, steps: int = STEPS_TO_STORE
    ) -> Iterator[Action]:
        """New prompts, one at a time, that take so much of the host tier."""
        for tokens in setup.prompts_that_fill(segments):
            yield Submit(request=self.new_name(), tokens=tokens)
            yield Step(times=steps)

    def _preempted_once_evicted(self, setup: EngineSetup) -> Iterator[Action]:
        """Both tiers lose the prompt of a request that still runs, and has to compute it again."""
        tokens = min(setup.alignment + 1, setup.max_model_len // 2)
        output = min(setup.max_model_len - 1 - tokens, STEPS_TO_STORE)
        yield from (
            Submit(request=self.new_name(), tokens=tokens, max_tokens=output),
            Step(times=3),
        )
        yield from self._filling(setup, setup.host_segments, steps=output // 3 + 1)
        yield from (Reset(running=True), Step(times=STEPS_TO_STORE))

    def _pushed_to_the_edge(self, setup: EngineSetup) -> Iterator[Action]:
        """A prompt is used time and again, and each time others then leave it just room."""
        segments = self.rng.integer(1, max(1, min(3, setup.host_segments // 2)))
        tokens = min(segments * setup.alignment + 1, setup.max_model_len - 1)
        used, rest = Submit(request=self.new_name(), tokens=tokens), setup.host_segments - segments
        for use in range(_USES):
            if use % 2:  # it is the oldest in the tier, and the others come while it runs
                output = self.pick((6, 9, 13))
                for_output = (output + 1) // setup.alignment * setup.offload_decode
                yield from (used.model_copy(update={"max_tokens": output}), Step(times=3))
                yield from self._filling(setup, rest - for_output, steps=3)
                yield Step(times=STEPS_TO_STORE)
            else:
                output = self.pick((2, 1, 4, 2, 6))
                yield used.model_copy(update={"max_tokens": output})
                yield Step(times=STEPS_TO_STORE)
                yield from self._filling(setup, rest + self.pick((0, 0, segments - 1)))
            if self.chance(2):  # or else the device serves it
                yield Reset()
            used = self._again(used)
        if self.chance(3):  # all else is stored while it loads
            yield from (Reset(), Hold(role="load"), used, Step(times=2))
            yield from self._filling(setup, setup.host_segments)
        else:
            yield from (Reset(), used, Step(times=STEPS_TO_STORE))

    def _again(self, earlier: Submit, **changes: Any) -> Submit:
        same = {"request": self.new_name(), "prefix": earlier.request, "shared": None}
        return earlier.model_copy(update=same | {"differs_for": None} | changes)

    def _hit_in_both_tiers(self) -> Iterator[Action]:
        """The device gets back the start of a stored prompt, and then the whole is asked for."""
        whole = self.pick(list(self.driver.requests.values())).submitted
        shared = self._length(self.driver.setup, whole.tokens)
        yield self._again(whole, streams=False, shared=shared)
        yield Step(times=STEPS_TO_STORE)
        yield self._again(whole, streams=False)

    def _troubled_load(self) -> Iterator[Action]:
        """Left to chance, most faults would meet no load."""
        stored = self.pick(list(self.driver.requests.values())).submitted
        faults = [f for f in _FAULTS_OF_A_LOAD if self.possible(f)]
        fault = self.pick(faults) if faults else None
        if fault in ("evict", "damage") and self.driver.setup.disk_tier:
            yield Reset(external=self._can_reset_both_tiers)  # or the host tier would serve it
        if not fault or self.chance(2):
            yield Hold(role="load")
        if fault:
            yield self.draw(fault)
        yield self._again(stored, max_tokens=self.output_length(self.driver.setup))
        yield self.step()
        if self.driver.held and self.chance(2):
            yield self.release()
