"""A case with the violation that it shows, and the test that a changed case still shows it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from kvconform.cases.format import Case
from kvconform.cases.signature import Signature, without
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.rules.checker import Place, Violation
from kvconform.rules.comparison import NoWorseThanTheBase
from kvconform.triage.comparing import compared

# It saves 180 steps, so a livelock with a period of up to six steps stops where it would have.
_HURRIED_STALL_SPEED = 10


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    violation: Violation

    @property
    def case(self) -> Case:
        return self.outcome.case

    @property
    def signature(self) -> Signature:
        return Signature.of(self.violation.place, self.case)

    @property
    def needs_audit(self) -> bool:
        return self.violation not in self.outcome.before_audit


class Retrier:
    """Runs variants of a failing case, and counts the runs."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.runs = 0
        self.corrupt: dict[Place, Outcome] = {}
        """For each place, the first variant that had wrong data there."""
        self.harness_errors: set[str] = set()
        self.accepts: Callable[[Failure], bool] = lambda failure: True

    @contextlib.contextmanager
    def giving_up_on_stalls_early(self) -> Iterator[None]:
        """Shortens the wait for a hang. A delay may then look like one, so rerun what is found."""
        patient = self.interpreter
        self.interpreter = replace(patient, stall_speed=_HURRIED_STALL_SPEED)
        try:
            yield
        finally:
            self.interpreter = patient

    def run(self, case: Case, audit: bool = True) -> Outcome:
        self.runs += 1
        outcome = self.interpreter.run(case, audit)
        if outcome.is_a_harness_error:
            self.harness_errors.add(str(outcome.inconclusive))
        for violation in outcome.violations:
            if violation.consequence == "corruption":
                self.corrupt.setdefault(violation.place, outcome)
        return outcome

    def reproduced_in(self, outcome: Outcome, failure: Failure) -> Failure | None:
        place = failure.violation.place
        if failure.violation.rule == NoWorseThanTheBase.name:
            outcome, _ = compared(self.interpreter, outcome)
        again = next((Failure(outcome, v) for v in outcome.violations if v.place == place), None)
        return again if again and self.accepts(again) else None

    def without(self, failure: Failure, conditions: Iterable[str]) -> Failure | None:
        """The same failure, if it stays when these are taken away."""
        case = without(failure.case, conditions)
        return self.reproduced_in(self.run(case), failure) if case else None

    def with_only_what_it_needs(self, failure: Failure, of_the_workload: bool = False) -> Failure:
        signature = failure.signature
        for condition in sorted(signature.outline.conditions) + sorted(
            signature.workload if of_the_workload else ()
        ):
            if condition in failure.signature.conditions:  # or it went with another
                failure = self.without(failure, [condition]) or failure
        return failure
