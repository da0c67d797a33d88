"""Replays a failure before it is reported, to learn whether it comes back and why it happens."""

import dataclasses

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature
from kvconform.core.setups import EngineSetup
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.support import resolve_setup
from kvconform.protocols import Subject
from kvconform.results.messages import Found, Scaled
from kvconform.rules.comparison import NoWorseThanTheBase
from kvconform.triage.explain.blame import suspect
from kvconform.triage.explain.recorder import record
from kvconform.triage.explain.scaling import scale_up
from kvconform.triage.failure import Failure, Retrier

_REPLAYS = 3


def as_found(failure: Failure, signature: Signature | None = None) -> Found:
    return Found(
        violation=failure.violation,
        case=failure.case.to_data(),
        signature=signature or failure.signature,
        logged_errors=failure.outcome.logged_errors,
    )


def _times_it_comes_back(interpreter: Interpreter, case: Case, failure: Failure) -> int:
    runs = (interpreter.run(case).violations for _ in range(_REPLAYS))
    return sum(failure.violation.place in [v.place for v in violations] for violations in runs)


def at_serving_sizes(interpreter: Interpreter, failure: Failure) -> Scaled | None:
    if not interpreter.subject.load_worker or SUITES[failure.case.suite].drives != "engine":
        return None
    return scale_up(Retrier(interpreter), failure)


def serve_line(subject: Subject, case: Case) -> str | None:
    setup = resolve_setup(subject, case.suite, case.setup)
    if subject.as_serve_line and isinstance(setup, EngineSetup):
        return subject.as_serve_line(setup)
    return None


def examine(interpreter: Interpreter, case: Case, failure: Failure, found: Found) -> None:
    """Adds the evidence to `found`."""
    if failure.violation.rule == NoWorseThanTheBase.name:  # which no single run shows
        return
    if recording := record(interpreter, case, failure.violation):
        found.timeline, found.lines, found.engines_order, shortage = recording
        evidence = "\n".join(filter(None, [found.violation.evidence, shortage]))
        found.violation = dataclasses.replace(found.violation, evidence=evidence)
    found.suspect = suspect(interpreter, case, failure.violation)
    if failure.outcome.may_vary or not recording:
        found.rate = f"{_times_it_comes_back(interpreter, case, failure)} of {_REPLAYS}"
