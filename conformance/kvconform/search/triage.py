"""What is asked of a failing case: what it needs, whose fault it is, and how often it fails."""

import dataclasses
from collections.abc import Collection

from kvconform.actions import SUITES
from kvconform.cases.format import Case
from kvconform.interpreter import Interpreter, Outcome
from kvconform.process.messages import Found
from kvconform.report.model import Suspect
from kvconform.rules.checker import Violation
from kvconform.search.recorder import record
from kvconform.setups import OPTIONS
from kvconform.signature import disturbances, without

REPLAYS = 3


def fails_again(interpreter: Interpreter, case: Case, violation: Violation) -> bool:
    return violation.place in [other.place for other in interpreter.run(case).violations]


def without_needless_disturbances(
    interpreter: Interpreter, case: Case, violation: Violation
) -> Case:
    for disturbance in sorted(disturbances(case)):
        if fails_again(interpreter, calmer := without(case, disturbance), violation):
            case = calmer
    return case


def _breaks_in_the_end(interpreter: Interpreter, case: Case, outcome: Outcome, rule: str) -> bool:
    """A run stops at its first corruption. The control may store a block that the engine spoilt
    before anyone reads it, so the case is run again without the rule that stopped it."""
    if any(other.rule == rule for other in outcome.violations):
        return True
    stoppers = {v.rule for v in outcome.violations if v.consequence == "corruption" and not v.mild}
    if not stoppers:
        return False
    overlooked = interpreter.overlooked_rules | stoppers
    lenient = dataclasses.replace(interpreter, overlooked_rules=overlooked)
    return _breaks_in_the_end(lenient, case, lenient.run(case), rule)


def _suspect(interpreter: Interpreter, case: Case, violation: Violation) -> Suspect | None:
    """A correct connector that breaks the same rule in the same case clears this one."""
    if interpreter.subject.control is None or SUITES[case.suite].drives != "engine":
        return None
    control = interpreter.subject.control()
    setup = {k: v for k, v in case.setup.items() if k not in OPTIONS or k in control.options}
    setup = interpreter.subject.space.defaults() | setup
    with_control = dataclasses.replace(interpreter, subject=control)
    case = case.model_copy(update={"setup": setup})
    outcome = with_control.run(case)
    if _breaks_in_the_end(with_control, case, outcome, violation.rule):
        return "engine"
    return "unknown" if outcome.failed or outcome.refusal or outcome.unjudged else "connector"


def examine(
    interpreter: Interpreter,
    case: Case,
    violation: Violation,
    needs: Collection[str],
    may_vary: bool,
) -> Found:
    found = Found(violation=violation, case=case.to_data(), needs=frozenset(needs))
    found.timeline = record(interpreter, case, violation)
    found.suspect = _suspect(interpreter, case, violation)
    if may_vary:
        times = sum(fails_again(interpreter, case, violation) for _ in range(REPLAYS))
        found.rate = f"{times} of {REPLAYS}"
    return found
