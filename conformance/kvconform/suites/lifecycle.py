"""Requests that arrive, share prefixes, are preempted and aborted, in a small and busy engine."""

from collections.abc import Iterator
from typing import Any, ClassVar

from kvconform.actions import Abort, Action, Evict, FailLoad, FailStore, Reset, Step, Submit
from kvconform.suites.engine_driver import EngineDriver
from kvconform.suites.moves import Moves, nth_name

_MAX_LIVE_REQUESTS = 6


class LifecycleMoves(Moves[EngineDriver]):
    suite = "lifecycle"
    length = 40
    always: ClassVar[dict[str, float]] = {"submit": 3, "step": 5}
    sometimes: ClassVar[dict[str, float]] = {
        "abort": 1.5,
        "reset": 2,
        "hold": 1,
        "fail_load": 1,
        "fail_store": 0.5,
        "evict": 0.5,
    }

    def groups(self) -> list[dict[str, int]]:
        capabilities = self.subject.capabilities
        full = {"block_size": self.pick((4, 4, 8, 16))}
        if "window-only" in capabilities and self.chance(12):
            return [self.window_group()]
        if "hybrid" not in capabilities or not self.chance(2):
            return [full]
        return [full, *(self.window_group() for _ in range(2 if self.chance(8) else 1))]

    def window_group(self) -> dict[str, int]:
        return {"block_size": self.pick((4, 4, 4, 8)), "window": self.pick((8, 4, 5, 6, 12))}

    def options(self) -> dict[str, Any]:
        options = self.subject.options.items()
        return {
            key: self.pick(values[1:]) for key, values in options if values[1:] and self.chance(3)
        }

    def setup(self) -> dict[str, Any]:
        return {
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

    def fitted_setup(self) -> dict[str, Any]:
        return self.subject.space.fit(self.setup(), self.dice.integer(0, 3))

    def opening(self) -> Iterator[Action]:
        """Often start with prefixes that only the external cache has, so loads come at once."""
        if prompts := self.pick((1, 0, 2, 0, 1)):
            for _ in range(prompts):
                yield self.submit()
            yield Step(times=40)
            yield Reset()

    def possible(self, name: str) -> bool:
        match name:
            case "submit":
                return len(self.driver.live) < _MAX_LIVE_REQUESTS
            case "abort":
                return bool(self.driver.live)
            case "reset":
                return bool(self.driver.requests)
            case "fail_load":
                return self.driver.can_fail_loads and not self.driver.load_will_fail
            case "fail_store" | "evict":
                return "remote-store" in self.subject.capabilities and bool(self.driver.requests)
        return super().possible(name)

    def _length(self, longest: int) -> int:
        """Any length, but often one at or next to a block's edge."""
        tokens = self.dice.integer(1, longest)
        if self.chance(3):
            block = self.driver.setup.largest_block
            if self.subject.space.span and self.chance(2):
                block = self.subject.space.span
            tokens = -(-tokens // block) * block + self.pick((0, 1, -1))
        return max(1, min(tokens, longest))

    def submit(self) -> Submit:
        setup, earlier = self.driver.setup, list(self.driver.requests.values())
        longest = setup.max_model_len - 1
        # Admission leaves room for a whole prompt, so preemption needs short ones that grow.
        tokens, prefix, shared = self._length(longest // self.pick((1, 1, 1, 3))), None, None
        kind = (
            self.pick(("fresh", "repeat", "fork", "follow-up", "overlap")) if earlier else "fresh"
        )
        if kind != "fresh":
            other = self.pick(earlier)
            prefix, known = other.submitted.request, other.submitted.tokens
            if kind == "repeat":
                tokens = known
            elif kind == "follow-up":
                tokens = min(known + len(other.output) + self.dice.integer(1, 9), longest)
            elif kind == "fork":
                shared = self._length(known)
        return Submit(
            request=nth_name(len(earlier)),
            tokens=tokens,
            max_tokens=self.dice.integer(1, self.pick((1, 4, 12, 24))),
            prefix=prefix,
            shared=shared,
            priority=self.dice.integer(0, 2) if setup.priority else 0,
        )

    def step(self) -> Step:
        # Single steps stop in short-lived states, such as between a grant and its report.
        return Step(times=self.pick((1, 1, 1, 1, 1, 2, 3, 5, 12)))

    def urgency(self, name: str) -> float:
        return 4 if name in ("abort", "reset", "evict") and self.driver.loading else 1

    def abort(self) -> Abort:
        live = self.driver.live
        loading = [request for request in self.driver.loading if request in live]
        request = self.pick(loading if loading and not self.chance(3) else live)
        return Abort(request=request, mid_step=self.chance(3))

    def reset(self) -> Reset:
        external = "external-reset" in self.subject.capabilities and self.chance(3)
        return Reset(external=external, running=self.chance(3))

    def fail_load(self) -> FailLoad:
        return FailLoad(lasting="remote-store" in self.subject.capabilities and self.chance(3))

    def fail_store(self) -> FailStore:
        return FailStore()

    def evict(self) -> Evict:
        return Evict(every=self.pick((1, 2, 3, 5)))
