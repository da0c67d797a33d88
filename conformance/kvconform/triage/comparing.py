"""Runs a case that has passed on the base too, to see whether it went worse or better."""

import dataclasses
from collections import Counter

from kvconform.cases.actions import SUITES
from kvconform.cases.signature import features, injected_faults, pressure
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.on_base import OnBase
from kvconform.harness.outcome import Outcome
from kvconform.results.comparison import OVERALL, Comparison
from kvconform.rules.checker import Violation
from kvconform.rules.comparison import NoWorseThanTheBase

_TRIES_IN_REAL_TIME = 3


def _judge(interpreter: Interpreter, ours: Outcome, base: OnBase) -> Violation | None:
    if not (ours.measures and base.measures):
        return None
    return NoWorseThanTheBase.judge(ours.measures, base.measures, interpreter.subject.name)


def _counted(ours: Outcome, base: OnBase) -> Comparison:
    counts = Comparison(failed_only_on_base=Counter(error.rule for error in base.errors))
    if ours.measures and base.measures:
        here = sum(ours.measures.hits_beside(base.measures).values())
        there = sum(base.measures.hits_beside(ours.measures).values())
        counts.exercised_on_base.update(base.exercised)
        for name in (
            OVERALL,
            *features(ours.case),
            *injected_faults(ours.case),
            *pressure(ours.case),
        ):
            counts.examples[name], counts.with_fewer_hits[name] = 1, int(here < there)
            counts.hit_tokens[name], counts.hit_tokens_on_base[name] = here, there
    return counts


def compared(interpreter: Interpreter, outcome: Outcome) -> tuple[Outcome, Comparison]:
    """The outcome with the verdict of `no-worse-than-the-base`, and what it adds to the totals."""
    if not (interpreter.base and outcome.measures):
        return outcome, Comparison()
    ours = outcome
    for tries_left in reversed(range(_TRIES_IN_REAL_TIME)):
        base = interpreter.base(ours.case, None)
        violation = _judge(interpreter, ours, base)
        if not (violation and tries_left and (ours.may_vary or base.may_vary)):
            break
        ours = interpreter.run(ours.case)
    is_judged = base.measures and SUITES[ours.case.suite].drives == "engine"
    judged = dataclasses.replace(
        ours,
        violations=[*ours.violations, *filter(None, [violation])],
        exercised=ours.exercised | ({NoWorseThanTheBase.name} if is_judged else set()),
    )
    return judged, _counted(ours, base)
