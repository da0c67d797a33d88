"""Draws each action on an engine, and knows when it makes sense."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvconform.cases.actions import (
    Abort,
    Append,
    Damage,
    Disconnect,
    Evict,
    FailLoad,
    FailStore,
    Kill,
    Pause,
    Reset,
    Restart,
    Resume,
    Sleep,
    Stall,
    Step,
    Submit,
    Wait,
)
from kvconform.core.setups import EngineSetup
from kvconform.protocols import Side
from kvconform.search.generators.engine_setups import EngineSetupGenerator
from kvconform.trace import Role

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver

# Single steps stop in short-lived states, such as between an allocation and its load's report.
STEP_COUNTS = (1, 1, 1, 1, 1, 2, 3, 5, 12)
STEPS_TO_STORE = 40
WAITS = (45, 3, 20)
EVERY_NTH = (1, 2, 3, 5)
_MAX_LIVE_REQUESTS = 6
SIDES: tuple[Side, ...] = ("decode", "prefill")
# One name serves as both, since keys that merely join the two would confuse them.
_TENANTS = ((None, None), ("x", None), ("y", None), (None, "x"), (None, "y"), ("x", "y"))


class EngineActionGenerator(EngineSetupGenerator):
    driver: "EngineDriver"

    @property
    def roles(self) -> tuple[Role, ...]:
        setup, roles = self.driver.setup, super().roles
        roles += ("rank",) if setup.workers > 1 else ()
        has_files = self.can("kill") and (self.subject.keeps_state or setup.disk_tier)
        return (*roles, "file") if setup.engines > 1 or has_files else roles

    @property
    def _is_a_pair(self) -> bool:
        return self.can("prefill-decode")

    @cached_property
    def _has_tenants(self) -> bool:
        return self.chance(4)

    @cached_property
    def _has_sessions(self) -> bool:
        return self.chance(8)

    def offers(self, name: str) -> bool:
        stores = self.driver.bench.stores
        if name in self.subject.space.left_out:
            return False
        match name:
            case "fail_load":
                return self.driver.can_fail_loads
            case "fail_store":
                return any(store.fail_next_put is not None for store in stores)
            case "evict" | "damage":
                return bool(stores)
            case "wait" | "stall":
                return self._is_a_pair
            case "disconnect":
                return bool(self.driver.bench.links)
            case "kill":
                return self.can("kill")
            case "pause" | "resume":
                return self.can("pause")
            case "sleep":
                return self.driver.can_sleep
            case "append":
                return self._can_stream(self.driver.setup)
            case "restart":
                return bool(self.subject.keeps_state or stores)
        return True

    def possible(self, name: str) -> bool:
        driver = self.driver
        if not super().possible(name):
            return False
        match name:
            case "submit":
                return len(driver.live) < _MAX_LIVE_REQUESTS
            case "abort":
                return bool(driver.live)
            case "reset":
                return bool(driver.requests)
            case "fail_load":
                return not driver.load_will_fail
            case "fail_store":
                return any(store.fail_next_put is False for store in driver.bench.stores)
            case "evict" | "damage":
                return bool(driver.stats["stores"])
            case "wait" | "stall" | "disconnect":
                return driver.can_wait and bool(driver.live)
            case "kill":
                return bool(driver.requests)
            case "pause" | "sleep":
                return bool(driver.requests and not driver.pausing)
            case "resume":
                return bool(driver.pausing)
            case "append":
                return any(self._room_in(name) > 0 for name in driver.waiting_sessions)
            case "restart":
                return bool(driver.requests and not driver.live)
        return True

    def _can_stream(self, setup: EngineSetup) -> bool:
        is_left_out = "streams" in self.subject.space.left_out
        return self.can("streaming") and not (setup.draft_tokens or is_left_out)

    def _room_in(self, session: str) -> int:
        request = self.driver.requests[session]
        return self.driver.setup.max_model_len - request.length - request.submitted.max_tokens

    def _length(self, setup: EngineSetup, longest: int) -> int:
        """Any length, but often one at or next to the edge of a block or an attention chunk."""
        tokens = self.rng.integer(1, longest)
        chunk = max(group.attention_chunk or 0 for group in setup.groups)
        if chunk and self.chance(2):  # few examples have chunks, and all is freed at their ends
            tokens = max(1, tokens // chunk) * chunk + self.pick((0, 0, 1, -1))
        elif self.chance(3):
            block = setup.largest_block
            if self.subject.space.span and self.chance(2):
                block = self.subject.space.span
            tokens = -(-tokens // block) * block + self.pick((0, 1, -1))
        return max(1, min(tokens, longest))

    def prompt_length(self, setup: EngineSetup) -> int:
        # Admission leaves room for a whole prompt, so preemption needs short ones that grow.
        return self._length(setup, (setup.max_model_len - 1) // self.pick((1, 1, 1, 3)))

    def output_length(self, setup: EngineSetup) -> int:
        return self.rng.integer(1, self.pick((1, 4, 12, 24)))

    def tenant(self) -> dict[str, Any]:
        salt, adapter = self.pick(_TENANTS) if self._has_tenants else (None, None)
        return {"salt": salt, "adapter": adapter}

    def request_options(self, setup: EngineSetup) -> dict[str, Any]:
        return {
            "priority": self.rng.integer(0, 2) if setup.priority else 0,
            "skips_cache": self._has_tenants and not self._is_a_pair and self.chance(4),
            "stops": self.chance(4),
            "image": self.pick((None, "x", "y")) if setup.multimodal else None,
            "engine": self.rng.integer(0, 1) if setup.engines > 1 else 0,
            "streams": self._has_sessions and self._can_stream(setup) and self.chance(2),
        }

    def submit(self) -> Submit:
        setup, earlier = self.driver.setup, list(self.driver.requests.values())
        longest = setup.max_model_len - 1
        tokens, prefix, shared = self.prompt_length(setup), None, None
        kinds = ("fresh", "repeat", "fork", "follow-up", "overlap")
        kind, differs_for = self.pick(kinds) if earlier else "fresh", None
        if kind != "fresh":
            other = self.pick(earlier)
            prefix, known = other.submitted.request, other.submitted.tokens
            if kind == "repeat":
                tokens = known
            elif kind == "follow-up":
                tokens = min(known + len(other.output) + self.rng.integer(1, 9), longest)
            elif kind == "fork":
                shared, differs_for = self._length(setup, known) - 1, 1 if self.chance(4) else None
        return Submit(
            request=self.new_name(),
            tokens=tokens,
            prefix=prefix,
            shared=shared,
            differs_for=differs_for,
            **self.tenant(),
            max_tokens=self.output_length(setup),
            **self.request_options(setup),
        )

    def again(self, earlier: Submit, **changes: Any) -> Submit:
        same = {"request": self.new_name(), "prefix": earlier.request, "shared": None}
        return earlier.model_copy(update=same | {"differs_for": None} | changes)

    def step(self) -> Step:
        return Step(times=self.pick(STEP_COUNTS))

    def urgency(self, name: str) -> float:
        interrupts = name in ("abort", "reset", "evict", "sleep", "stall")
        is_half_written = name == "kill" and "file" in self.driver.held
        return 20 if is_half_written else 4 if interrupts and self.driver.loading else 1

    def abort(self) -> Abort:
        live = self.driver.live
        loading = [request for request in self.driver.loading if request in live]
        request = self.pick(loading if loading and not self.chance(3) else live)
        return Abort(
            request=request, mid_step=self.chance(3), error=self.chance(2 if self._is_a_pair else 5)
        )

    def reset(self) -> Reset:
        # While requests hold blocks, a plain reset is refused and does nothing.
        rarity = 2 if self.driver.live else 4
        external = self.driver.can_reset_both_tiers and self.chance(rarity)
        return Reset(external=external, running=self.chance(2 if self.driver.live else 3))

    def fail_load(self) -> FailLoad:
        return FailLoad()

    def wait(self) -> Wait:
        return Wait(seconds=self.pick(WAITS))

    def damage(self) -> Damage:
        return Damage(every=self.pick(EVERY_NTH))

    def restart(self) -> Restart:
        return Restart()

    def kill(self) -> Kill:
        return Kill()

    def pause(self) -> Pause:
        return Pause()

    def sleep(self) -> Sleep:
        return Sleep(external=self.driver.can_reset_both_tiers and self.chance(2))

    def resume(self) -> Resume:
        return Resume()

    def stall(self) -> Stall:
        return Stall(side=self.pick(SIDES), seconds=self.pick(WAITS))

    def disconnect(self) -> Disconnect:
        return Disconnect(seconds=self.pick(WAITS))

    def append(self) -> Append:
        session = self.pick([s for s in self.driver.waiting_sessions if self._room_in(s) > 0])
        tokens = self._length(self.driver.setup, min(self._room_in(session), 12))
        return Append(request=session, tokens=tokens)

    def fail_store(self) -> FailStore:
        return FailStore()

    def evict(self) -> Evict:
        return Evict(every=self.pick(EVERY_NTH))
