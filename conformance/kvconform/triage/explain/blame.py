"""Whose fault a failure is: a correct connector that fails alike in its case clears this one."""

import dataclasses

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.cases.signature import same_across_connectors
from kvconform.core.features import OPTIONS
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.results.report import Suspect
from kvconform.rules import RULES
from kvconform.rules.checker import Violation


def _breaks_in_the_end(
    interpreter: Interpreter, case: Case, outcome: Outcome, violation: Violation
) -> bool:
    """Whether the reference fails in the same way. A run stops at its first corruption. The
    reference may store a block that the engine spoilt before anyone reads it, so the case is run
    again without the rule that stopped it."""
    if any(same_across_connectors(violation, other) for other in outcome.violations):
        return True
    stoppers = {
        v.rule for v in outcome.violations if v.consequence == "corruption" and not v.is_warning
    }
    if not stoppers:
        return False
    overlooked = interpreter.overlooked_rules | stoppers
    lenient = dataclasses.replace(interpreter, overlooked_rules=overlooked)
    return _breaks_in_the_end(lenient, case, lenient.run(case), violation)


def suspect(interpreter: Interpreter, case: Case, violation: Violation) -> Suspect | None:
    if interpreter.subject.control is None or SUITES[case.suite].drives != "engine":
        return None
    if "prefill-decode" in interpreter.subject.capabilities:  # the reference hands nothing over
        return None
    if violation.rule not in RULES:  # the user's own may ask what no other connector promises
        return None
    reference = interpreter.subject.control()
    setup = interpreter.subject.space.defaults_with(interpreter.subject.options) | case.setup
    setup = {k: v for k, v in setup.items() if k not in OPTIONS or k in reference.options}
    with_reference = dataclasses.replace(interpreter, subject=reference, base=None)
    case = case.model_copy(update={"setup": setup})
    outcome = with_reference.run(case)
    if _breaks_in_the_end(with_reference, case, outcome, violation):
        return "engine"
    return "unknown" if outcome.failed or outcome.refusal or outcome.inconclusive else "connector"
