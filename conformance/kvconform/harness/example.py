"""One run of a case: sets up the trace, the rules and the driver, and applies the actions."""

import bdb
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kvconform import trace
from kvconform.cases.actions import SUITES, Action
from kvconform.cases.format import Case
from kvconform.core import garbage, source
from kvconform.core.errors import Deadlock, clipped, describe
from kvconform.core.features import features_of
from kvconform.core.losses import advice
from kvconform.core.missing import misfit, not_the_subjects_fault
from kvconform.core.setups import EngineSetup
from kvconform.coverage.events import Events
from kvconform.coverage.situations import Reach
from kvconform.harness import logged_errors
from kvconform.harness.drivers.driver import Driver, NotApplicable
from kvconform.harness.drivers.engine import EngineDriver
from kvconform.harness.drivers.queue import QueueDriver
from kvconform.harness.drivers.ring import RingDriver
from kvconform.harness.outcome import Outcome
from kvconform.harness.refused_connections import Unreachable, giving_up_soon
from kvconform.harness.salts import EarlierState
from kvconform.harness.support import (
    is_refusal,
    may_be_the_machines_fault,
    refusal_of_a_peer,
    setup_or_why_not,
)
from kvconform.model import Model
from kvconform.model.cache_watcher import CacheWatcher
from kvconform.protocols import Bench
from kvconform.rules import RULES, user_checks
from kvconform.rules.checker import Place, Violation
from kvconform.rules.comparison import NoWorseThanTheBase
from kvconform.rules.engine_health import NoCrashOnLegalInput
from kvconform.rules.ledger import Ledger

if TYPE_CHECKING:
    from kvconform.harness.interpreter import Interpreter

_DRIVERS: dict[str, Callable[..., Driver]] = {
    "engine": EngineDriver,
    "queue": QueueDriver,
    "ring": RingDriver,
}
_SPECIFICITY = {name: rank for rank, name in enumerate(RULES)}
_RELY_ON_CAPACITY = {name for name, rule in RULES.items() if rule.relies_on_capacity}
_nonces = itertools.count(1)


class _Decided(BaseException):
    """Leaves a multi-step action once more steps could only blur the finding."""


class Example:
    """One run of a case, fed an action at a time."""

    def __init__(self, interpreter: "Interpreter", case: Case) -> None:
        subject, device, journal = interpreter.subject, interpreter.device, interpreter.journal
        if subject.keeps_state:
            case = case.model_copy(update={"prompt_salt": interpreter.salts.for_a_run_of(case)})
        journal.begin(case)
        logged_errors.take()
        self.driver: Driver | None = None
        self._journal, self._left_out = journal, subject.space.left_out
        self.actions: list[Action] = []
        self._outcome = Outcome(case)
        self.violations: list[Violation] = []
        self._refused_with: Exception | None = None
        self._cannot_go_on = False

        events = trace.Trace()
        events.listen(trace.Inconclusive, self._stop_judging)
        session = device.session(events, case.schedule)
        setup, why_not = setup_or_why_not(subject, case)
        nonce = 0 if device.detects_races else next(_nonces)
        is_lossy = subject.is_lossy and isinstance(setup, EngineSetup)
        model = Model(session, events, nonce, getattr(setup, "dtype", "float16"), is_lossy)
        salt = case.prompt_salt or ""
        self.bench = bench = Bench(
            session, events, model, device.detects_races, salt, interpreter.worker, subject
        )
        bench.cleanup.enter_context(garbage.uncollected())
        self._earlier_state = EarlierState()
        if subject.keeps_state:
            session.expect_unsimulated_threads()
            events.subscribe(self._earlier_state)
        events.listen(trace.ShutDown, self._note_threads)
        events.listen(trace.Unseen, lambda event: self._outcome.unseen.add(event.what))
        events.listen(trace.Stalled, self._note_stall)
        events.listen(trace.WorkerChosen, self._note_worker)
        self.ledger = ledger = Ledger(subject, setup, bench, interpreter.tier_blocks)
        self._checkers = [
            checker(ledger, self.violations)
            for name, checker in RULES.items()
            if name not in interpreter.overlooked_rules | self._left_out
            and (name in subject.claims or not checker.only_if_claimed)
            and (device.detects_races or not checker.needs_race_detector)
        ]
        for checker in self._checkers:
            checker.setup()
        own = [checker(ledger, self.violations) for checker in subject.checks]
        for checker in own:
            user_checks.start(checker, events)
        self.reach, self.events = Reach(ledger), Events(ledger)
        for observer in self._observers(ledger):
            events.subscribe(observer)
        self._checkers += own
        events.listen(trace.Crashed, self._end_at_a_warning)
        events.listen(trace.WrongKV, self._end_at_a_warning)
        if interpreter.guard:
            interpreter.guard(bench)
        if interpreter.watch:
            interpreter.watch(self)

        def start() -> None:
            make = _DRIVERS[SUITES[case.suite].drives]
            try:
                if subject.reset:
                    subject.reset()
                with giving_up_soon():
                    self.driver = make(subject, bench, self._checkpoint, setup)
                self.driver.stall_speed = interpreter.stall_speed
            except Unreachable as error:
                events.emit(trace.Inconclusive(f"the subject did not start: {error}"))
            except Exception as error:
                if misfit(error):
                    raise
                site = source.blame(error)
                cause = describe(error) + (f" (at {site})" if site else "")
                if may_be_the_machines_fault(error, subject) or not_the_subjects_fault(error):
                    events.emit(trace.Inconclusive(f"the subject did not start: {cause}"))
                elif is_refusal(error, setup):
                    self._outcome.refusal, self._refused_with = cause, error
                else:
                    raise

        self._outcome.refusal = why_not
        for feature in sorted(features_of(case.setup) & self._left_out):
            self._outcome.refusal = subject.space.why_left_out(feature)
        if not self.decided:
            self._attempt(start)
        refusal = self._outcome.refusal
        if refusal and interpreter.base and interpreter.base(case, None).started:
            events.emit(trace.NewlyRefused(refusal, self._refused_with))

    def _observers(self, ledger: Ledger) -> Sequence[object]:
        """The ledger comes after those that ask it about the state before an event."""
        return (
            *self._checkers,
            self.reach,
            self.events,
            ledger,
            ledger.tier,
            CacheWatcher(self.bench),
        )

    def has_broken(self, place: Place) -> bool:
        return any(violation.place == place for violation in self.violations)

    @property
    def decided(self) -> bool:
        stopped = self._outcome.refusal or self._outcome.inconclusive or self._cannot_go_on
        return bool(stopped) or not all(violation.is_warning for violation in self.violations)

    def _stop_judging(self, event: trace.Inconclusive) -> None:
        # After an error, trouble in the harness most likely just follows from it.
        if not self.decided:
            self._outcome.inconclusive = event.reason
            self._outcome.is_a_harness_error = event.is_a_harness_error
            if event.is_a_misfit:
                self._outcome.misfit = event.reason
                self._outcome.inconclusive += f"\n{advice(self.bench.subject.newest_tested)}"
        self.bench.trace.close()

    def _end_at_a_warning(self, event: trace.Crashed | trace.WrongKV) -> None:
        """An excused crash or wrong KV is only a warning, but all that follows comes of it."""
        if self.ledger.excuse_for(event):
            self._cannot_go_on = True
            self.bench.trace.close()

    def _note_threads(self, event: trace.ShutDown) -> None:
        self._outcome.threads_left = {thread.name for thread in event.threads}

    def _note_stall(self, event: trace.Stalled) -> None:
        self._outcome.has_stalled = True

    def _note_worker(self, event: trace.WorkerChosen) -> None:
        self._outcome.worker = event

    def _checkpoint(self) -> None:
        self._journal.alive()
        if self.decided:
            raise _Decided

    def _attempt(self, operation: Callable[[], None], may_be_skipped: bool = False) -> None:
        """Run code that calls the subject, and turn whatever goes wrong into events."""
        device, events = self.bench.device, self.bench.trace
        try:
            with device.running():
                operation()
        except _Decided:
            pass
        except Deadlock as deadlock:
            events.emit(trace.Deadlocked(*deadlock.args))
        except bdb.BdbQuit:
            events.emit(
                trace.Inconclusive("a debugger was left, or started without `replay --pdb`")
            )
        except (Exception, SystemExit) as error:
            if isinstance(error, NotApplicable) and may_be_skipped:
                raise
            if not isinstance(error, NotApplicable) and (site := source.blame(error)):
                events.emit(trace.failure(error, site))
            elif cause := misfit(error):
                events.emit(trace.Inconclusive(cause, is_a_misfit=True))
            else:
                stack = "".join(traceback.format_exception(error, limit=-6, chain=False))
                events.emit(trace.harness_error(clipped(stack, 5000)))

    def apply(self, action: Action) -> None:
        if self.decided or not (driver := self.driver):
            return
        if (allowed := action.without(self._left_out)) != action:
            withheld = self.bench.subject.withheld
            reasons = (withheld[fault] for fault in action.injected_faults if fault in withheld)
            reason = next(reasons, "it needs what the settings leave out")
            self._outcome.unapplied.append(f"`{action}` was skipped: {reason}")
        if allowed:
            self._apply(driver, allowed)

    def _apply(self, driver: Driver, action: Action) -> None:
        self._journal.action(action)
        try:
            self._attempt(lambda: driver.apply(action), may_be_skipped=True)
            self.actions.append(action)
        except NotApplicable as reason:
            self._outcome.unapplied.append(f"`{action}` was skipped: {reason}")

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if (driver := self.driver) and not self.decided:
            self._attempt(lambda: state.update(driver.state()))
        return state

    def finish(self, audit: bool = True) -> Outcome:
        outcome, driver = self._outcome, self.driver
        if driver:
            outcome.has_started = True
            # Also after a violation: a race is seen when its second access runs, and it names
            # the fault better than the wrong bytes that it caused.
            self._attempt(driver.stop_interfering)
            if not self.decided:
                self._attempt(driver.drain)
            outcome.before_audit = list(self.violations)
            outcome.reached = set(self.reach.reached)
            outcome.behaviours = self.events.behaviours | outcome.reached
            if audit and not self.decided:
                self._attempt(lambda: driver.audit(self.ledger.tier, outcome.case.audit_limit))
            if not self.decided:
                self._attempt(driver.close)
                self._attempt(driver.stop_interfering)
            self._note_a_refused_handshake()
            self._emit_logged_errors()
            outcome.unapplied += driver.unmet
            outcome.stats = driver.stats
        outcome.case = outcome.case.model_copy(update={"actions": tuple(self.actions)})
        outcome.violations = _one_per_fault(self.violations)
        outcome.exercised = {checker.name for checker in self._checkers if checker.exercised}
        outcome.exemptions = {f"{c.name}: {why}" for c in self._checkers for why in c.exemptions}
        for checker in self._checkers:
            if isinstance(checker, NoWorseThanTheBase) and driver and not self.decided:
                outcome.measures = checker.measures
        tier, broken = self.ledger.tier, {violation.rule for violation in outcome.violations}
        if broken & _RELY_ON_CAPACITY and tier.has_exact_room:
            outcome.filled_tier = tier.setup if 2 * tier.most_blocks_used > tier.blocks else None
        outcome.logged_errors = logged_errors.take()
        outcome.met_earlier_state = self._earlier_state.was_hit
        outcome.may_vary = self.bench.device.used_real_time
        self.abandon()
        return outcome

    def _note_a_refused_handshake(self) -> None:
        """The engines of a pair first compare their layouts when a request needs a transfer.
        A refusal explains failed loads and hangs, but never wrong KV."""
        if any(violation.consequence == "corruption" for violation in self.violations):
            return
        if error := refusal_of_a_peer(logged_errors.exceptions(), self.ledger.engine):
            self._outcome.refusal, self._outcome.has_started = describe(error), False
            self._outcome.before_audit.clear()
            self.violations.clear()
            self.bench.trace.close()

    def _emit_logged_errors(self) -> None:
        """Emits the logged errors at the end, since a thread outside the trace may have logged
        them."""
        for error in logged_errors.exceptions():
            if (site := source.blame(error)) and not not_the_subjects_fault(error):
                self.bench.trace.emit(trace.ErrorLogged(error, site))

    def abandon(self) -> None:
        """Give back threads and memory, judging nothing."""
        self.bench.trace.close()
        if self.driver and not self.driver.is_shut_down:
            self._attempt(self.driver.stop_interfering)
            self._attempt(self.driver.close)
        self.bench.device.close()
        self.bench.cleanup.close()


def _one_per_fault(violations: Sequence[Violation]) -> list[Violation]:
    """The warnings that came first, and the most specific of the errors."""
    errors = [violation for violation in violations if not violation.is_warning]
    if not errors:
        return list(violations)
    earlier = violations[: violations.index(errors[0])]
    if errors[0].rule == NoCrashOnLegalInput.name:  # in a thread or a kernel; the rest follows
        return [*earlier, errors[0]]
    return [
        *earlier,
        min(errors, key=lambda violation: _SPECIFICITY.get(violation.rule, len(RULES))),
    ]
