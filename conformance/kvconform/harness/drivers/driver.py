"""Applies a case's actions to a subject. This part is common to all suites."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from kvconform.cases.actions import Action, Hold, Release, ReleaseOne, Wait
from kvconform.protocols import Bench, SimulatedSession, Subject
from kvconform.rules.tier.model import TierModel
from kvconform.trace import Disturbed, HoldLifted, Role, ShutDown, StepEnded

STEP_SECONDS = 0.001


class NotApplicable(Exception):
    """The action makes no sense in the present state, so it was skipped."""


class Driver:
    """Has a method for each action of its suite, under the action's name."""

    def __init__(self, subject: Subject, bench: Bench, checkpoint: Callable[[], None]) -> None:
        """`checkpoint` is called between steps, and raises once the example is decided."""
        self.subject = subject
        self.bench = bench
        self.stats: Counter[str] = Counter()
        self.held: list[Role] = []
        self.unmet: list[str] = []
        """Holds and faults that never took effect."""
        self.is_shut_down = False
        self.stall_speed = 1
        """Above 1, it gives up on a stall so many times sooner."""
        self._checkpoint = checkpoint
        bench.trace.listen(HoldLifted, self._note_lifted)

    def _note_lifted(self, event: HoldLifted) -> None:
        self.stats["lifted_holds"] += 1
        self.unmet.append(f"hold {event.role} was lifted early, because {event.reason}")

    def _why_not(self, action: Action) -> str | None:
        return action.why_not_offered(self) or action.why_not_now(self)

    def allows(self, action: Action) -> bool:
        """Whether it applies, and the settings leave no part of it out."""
        return not self._why_not(action) and action.without(self.subject.space.left_out) is action

    def apply(self, action: Action) -> None:
        if reason := self._why_not(action):
            raise NotApplicable(reason)
        if action.injected_faults or isinstance(action, Wait):
            self.bench.trace.emit(Disturbed(action.injected_faults))
        getattr(self, action.name)(action)

    def state(self) -> dict[str, Any]:
        """The fields of a machine's `View`."""
        return {"held": self.held, "stats": self.stats, "idle": not (self.held or self.has_work())}

    def has_work(self) -> bool:
        return False

    def hold(self, action: Hold) -> None:
        self.held.append(action.role)
        self.bench.device.hold(action.role)

    def release(self, action: Release) -> None:
        self._lift(action.role)
        self.settle(polled=False)

    def release_one(self, action: ReleaseOne) -> None:
        device = cast(SimulatedSession, self.bench.device)
        if not (streams := device.held_streams(action.role)):
            raise NotApplicable("no stream is held back")
        streams[-action.newest].let_one_transfer_pass()
        self.settle(polled=False)

    def _lift(self, role: Role) -> None:
        self.held.remove(role)
        if not self.bench.device.release(role):
            self.unmet.append(f"hold {role} held nothing back")

    def settle(self, polled: bool, seconds: float = STEP_SECONDS) -> None:
        """Between two calls, whatever is not held back has time to finish, as on a real device."""
        self.bench.device.settle(seconds)
        self.bench.trace.emit(StepEnded(bool(self.held), polled, seconds))
        self._checkpoint()

    def stop_interfering(self) -> None:
        for role in list(self.held):
            self._lift(role)
        if self.bench.device.fail_next_load(False):
            self.unmet.append("fail_load met no load")
        self.bench.device.settle(STEP_SECONDS)

    def drain(self) -> None:
        """Quiescing: everything that was started must now complete."""
        raise NotImplementedError

    def audit(self, tier: TierModel, limit: int | None) -> None:
        """Read back what was stored, so that a poisoned entry comes out."""

    def close(self) -> None:
        """Shut the subject down, if it has a way to."""

    def _note_shutdown(self) -> None:
        self.is_shut_down = True
        self.bench.device.observe()
        self.bench.trace.emit(ShutDown(self.bench.device.live_threads()))


def stall_seconds(idle_steps: int, speed: int = 1) -> float:
    """Time passes ever faster during a stall, so that a subject's own timeouts get to fire. Two
    steps in eight stay quick, or an answer with a short life would always come too late."""
    if idle_steps % 8 < 2:
        return STEP_SECONDS
    return float(min(STEP_SECONDS * 1.1 ** min(speed * idle_steps, 100), 10.0))
