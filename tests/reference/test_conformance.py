"""The reference breaks no rule, and every faulty variant breaks the rule meant for it."""

from collections import Counter

import pytest

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.rules import RULES
from kvconform.runner.session import Session
from kvconform.search.failure import Failure, Retrier
from kvconform.search.fuzzer import Fuzzer
from kvconform.search.reducer import Limits, reduce
from kvconform_reference.faulty import VARIANTS

ORIGINAL_BUGS = list(VARIANTS)[:5]
MAX_EXAMPLES = 1500


def search_for(rule, interpreter, suite):
    outcomes = []

    def take(outcome):
        outcomes.append(outcome)
        return rule not in [v.rule for v in outcome.violations] and len(outcomes) < MAX_EXAMPLES

    Fuzzer(interpreter, suite, 0).run(take)
    assert rule in [violation.rule for violation in outcomes[-1].violations]
    return outcomes[-1], next(v for v in outcomes[-1].violations if v.rule == rule)


def test_every_rule_has_a_faulty_variant():
    """The rule that needs a base gets its variants in `test_no_false_pass.py`."""
    assert {v.rule for v in VARIANTS.values()} == set(RULES) - {"no-worse-than-the-base"}


def test_the_reference_holds_every_rule(interpreter):
    stats, exercised = Counter(), set()

    def take(outcome):
        assert (outcome.violations, outcome.inconclusive, outcome.refusal) == ([], None, None)
        stats.update(outcome.stats, examples=1)
        exercised.update(outcome.exercised)
        return stats["examples"] % 160

    fuzzers = {suite: Fuzzer(interpreter(), suite, 0) for suite in SUITES}
    for fuzzer in fuzzers.values():
        fuzzer.run(take)
    # Few examples leave a hit unused in a tier that is small enough to probe.
    while "lookup-repeatable" not in exercised and stats["examples"] < MAX_EXAMPLES:
        fuzzers["lifecycle"].run(lambda o: take(o) and "lookup-repeatable" not in exercised)
    assert min(stats["loads"], stats["stores"], stats["preemptions"]) > 0
    assert exercised == set(RULES) - {"device-portable", "no-worse-than-the-base"}


def test_a_tier_that_held_stores_still_fill_is_not_blamed(interpreter):
    actions = [
        {"hold": {"role": "store"}},
        {"submit": {"request": "A", "tokens": 8}},
        {"step": {"times": 4}},
        {"submit": {"request": "B", "tokens": 12}},
    ]
    case = Case(format=1, suite="lifecycle", setup={"host_blocks": 4}, actions=actions)
    assert interpreter().run(case).violations == []


def test_the_variant_that_needs_cuda_is_caught_on_an_npu(supervisor, tmp_path):
    def findings(subject):
        settings = Settings(subject=subject, device="sim-npu", examples=40, out=tmp_path)
        session = Session(settings, supervisor)
        session.search(*session.suites)
        return session.report.verdict, {finding.rule for finding in session.report.findings}

    assert findings("reference") == ("pass", set())
    assert findings("reference:cuda-only") == ("fail", {"device-portable"})


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "ignores-local-hits"))
        for name, variant in VARIANTS.items()
        if variant.device == "sim"
    ],
)
def test_the_fuzzer_catches_each_variant(interpreter, name):
    _, rule, suite, _ = VARIANTS[name]
    outcome, _ = search_for(rule, interpreter(f"reference:{name}"), suite)
    assert not interpreter().run(outcome.case).violations


@pytest.mark.parametrize("name", ORIGINAL_BUGS)
def test_the_cases_of_the_original_bugs_reduce(interpreter, name):
    _, rule, suite, _ = VARIANTS[name]
    faulty = interpreter(f"reference:{name}")
    failure, _ = reduce(Retrier(faulty), Failure(*search_for(rule, faulty, suite)), Limits())
    assert len(failure.case.actions) <= 10
    assert failure.violation in faulty.run(failure.case).violations


@pytest.mark.parametrize("name", ["shared-event"])
def test_a_rule_that_cannot_see_its_fault_in_a_suite_has_not_held_there(interpreter, name):
    outcomes = []
    fuzzer = Fuzzer(interpreter(f"reference:{name}"), "lifecycle", 0)
    fuzzer.run(lambda outcome: outcomes.append(outcome) or len(outcomes) < 10)
    assert any(outcome.stats["stores"] for outcome in outcomes)
    assert not any(VARIANTS[name].rule in outcome.exercised for outcome in outcomes)
