"""Requests that arrive, share prefixes, are preempted and aborted, in a small and busy engine."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from kvconform.cases.actions import Abort, Action, Hold, Reset, Step, Submit, Wait
from kvconform.core.setups import OPTIONS, EngineSetup
from kvconform.search.generators.engine_actions import STEPS_TO_STORE, EngineActionGenerator
from kvconform.search.generators.eviction import EvictionWorkload

_SMALL_TIER = 16
_FEW_SPARE = 2
_TWO_LEASES = 60  # in seconds, at vLLM's default
_FAULTS_OF_A_LOAD = ("fail_load", "evict", "damage")
_INTERRUPTIONS = (
    *("abort", "reset") * 3,
    "submit",
    "submit",
    "sleep",
    "kill",
    "wait",
    "stall",
    "disconnect",
)


class LifecycleGenerator(EngineActionGenerator):
    suite = "lifecycle"
    length = 40
    one_short_in: ClassVar[int | None] = 2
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
        self.is_plain = self.can("host-tier") and self.chance(10)
        if self.is_plain:  # so that the order of eviction shows
            plain = {"groups": [{"block_size": 4}], "host_blocks": 6, "max_model_len": 48}
            plain["spare_blocks"] = 32  # so that the device keeps what the tier has
            return {key: value for key, value in setup.items() if key not in OPTIONS} | plain
        return setup

    @property
    def _has_few_spare_blocks(self) -> bool:
        return self.driver.setup.spare_blocks <= _FEW_SPARE

    def _workload_for_the_setup(self) -> Iterable[Action] | None:
        """Often, if there is one that takes a set-up like this."""
        setup = self.driver.setup
        if self._is_a_pair and self.chance(4):
            return self._hand_overs_side_by_side()
        if setup.store_trigger == "on_preemption" and not self.chance(4):
            return self._outgrowing_the_pool(setup)
        if self.can("host-tier") and setup.host_blocks <= _SMALL_TIER:
            is_lru = setup.is_plain_lru and setup.host_segments > 1
            return EvictionWorkload(self) if is_lru and (self.is_plain or self.chance(2)) else None
        # Output is stored a step late, and a large tier keeps a bad store until the audit.
        if self._has_few_spare_blocks and setup.offload_decode and self.chance(2):
            return [*self._back_to_back(setup), Step(times=STEPS_TO_STORE)]
        if self._has_few_spare_blocks and setup.async_scheduling and self.chance(4):
            return self._load_behind_a_step_in_flight(setup)
        return None

    def opening(self) -> Iterator[Action]:
        """Often start with prefixes that only the external cache has, so loads come at once."""
        if workload := self._workload_for_the_setup():
            yield from workload
        elif prompts := self.pick((1, 0, 2, 0, 1)):
            for _ in range(prompts):
                yield self.submit()
            yield Step(times=STEPS_TO_STORE)
            yield Reset()
            if self.driver.requests and self.chance(2):
                yield from self.pick((self._hit_in_both_tiers, self._troubled_load))()
        elif self._has_few_spare_blocks and self.chance(2):
            yield from self._back_to_back(self.driver.setup)

    def _back_to_back(self, setup: EngineSetup) -> Iterator[Action]:
        """Each waits for the blocks of the one before, whose last store is then still to come."""
        for _ in range(self.rng.integer(2, 3)):
            blocks = (setup.max_model_len - 1) // setup.alignment
            end = max(setup.alignment * blocks + self.pick((1, 1, 0)), setup.max_model_len // 2)
            output = min(self.pick((2, 1, 2, 3, 6)), end - 1)
            yield Submit(request=self.new_name(), tokens=end - output, max_tokens=output)

    def _outgrowing_the_pool(self, setup: EngineSetup) -> Iterator[Action]:
        """Requests that are admitted side by side, and then decode until one is preempted."""
        longest = setup.max_model_len
        for _ in range(min(setup.max_running, self.rng.integer(2, 3))):
            tokens = self.rng.integer(longest // 4, longest // 2)
            yield Submit(request=self.new_name(), tokens=tokens, max_tokens=longest // 3)
        yield Step(times=self.rng.integer(1, longest // 2))

    def _load_behind_a_step_in_flight(self, setup: EngineSetup) -> Iterator[Action]:
        """A load waits for the blocks of a request that is aborted while the device writes them."""
        stored = Submit(request=self.new_name(), tokens=setup.max_model_len - 1)
        yield from (stored, Step(times=STEPS_TO_STORE), Reset(), Hold(role="compute"))
        output = setup.max_model_len // 4
        tokens = setup.max_model_len - output
        yield (owner := Submit(request=self.new_name(), tokens=tokens, max_tokens=output))
        yield self.again(stored)
        # Until its prompt is stored, the connector may hold on to its blocks.
        yield Step(times=tokens // setup.longest_chunk + self.pick((4, 5, 1)))
        yield Abort(request=owner.request, mid_step=self.chance(2))
        yield Step(times=2)  # the hold ends with the last action

    def _hand_overs_side_by_side(self) -> Iterator[Action]:
        """Each is slow, fails or is lost by the proxy, and then time passes for their leases."""
        if not self.chance(4):
            yield Hold(role="load")
        for _ in range(self.rng.integer(2, 3)):
            yield (request := self.submit())
            if self.chance(2):
                yield Abort(request=request.request, error=True)
            elif self.possible("fail_load") and self.chance(2):
                yield self.fail_load()
            yield Step(times=self.pick((4, 1, 8)))
        yield Wait(seconds=_TWO_LEASES)

    def _hit_in_both_tiers(self) -> Iterator[Action]:
        """The device gets back the start of a stored prompt, and then the whole is asked for."""
        whole = self.pick(list(self.driver.requests.values())).submitted
        shared = self._length(self.driver.setup, whole.tokens)
        yield self.again(whole, streams=False, shared=shared)
        yield Step(times=STEPS_TO_STORE)
        yield self.again(whole, streams=False)

    def _troubled_load(self) -> Iterator[Action]:
        stored = self.pick(list(self.driver.requests.values())).submitted
        yield from self._trouble_for_a_load()
        yield self.again(stored, max_tokens=self.output_length(self.driver.setup))
        yield self.step()
        if self.driver.held and self.chance(2):
            yield self.release()

    def _trouble_for_a_load(self) -> Iterator[Action]:
        """Left to chance, most faults would meet no load."""
        faults = [f for f in _FAULTS_OF_A_LOAD if self.possible(f)]
        fault = self.pick(faults) if faults else None
        if fault in ("evict", "damage") and self.driver.setup.disk_tier:
            # Or else the host tier would serve it.
            yield Reset(external=self.driver.can_reset_both_tiers)
        if not fault or self.chance(2):
            yield Hold(role="load")
        if fault:
            yield self.draw(fault)

    def short_example(self) -> Iterator[Action]:
        """The set-up's workload, or else one request and what interrupts it in its first steps."""
        if workload := self._workload_for_the_setup():
            yield from workload
            return
        setup = self.driver.setup
        # Where output is stored too, the request should go on to fill blocks afterwards.
        outputs = (4, 1, 6, *[3 * setup.alignment] * 2 * setup.offload_decode)
        changes = {"max_tokens": self.pick(outputs), "priority": int(setup.priority)}
        request = self.submit().model_copy(update=changes)
        if not self._is_a_pair and not self.chance(3):
            yield from (request, Step(times=STEPS_TO_STORE), Reset())
            request = self.again(request)
        if self.chance(2) and (self._is_a_pair or request.prefix):
            yield from self._trouble_for_a_load()
        elif self.chance(4):
            yield self.hold()
        yield request
        for _ in range(self.pick((1, 1, 2, 3))):
            yield Step(times=self.pick((1, 1, 2, 3, 4)))
            yield self._interruption()

    def _interruption(self) -> Action:
        setup = self.driver.setup
        if not setup.spare_blocks and self.chance(3):  # it is more urgent, and needs every block
            return Submit(request=self.new_name(), tokens=setup.max_model_len - 1)
        return self.draw(self.pick([name for name in _INTERRUPTIONS if self.possible(name)]))
