"""The reference breaks no rule, and every faulty variant breaks the rule meant for it."""

from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.actions import Hold, ReleaseOne, Reset, Step, Submit
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.rules import RULES
from kvconform.runner.session import Session
from kvconform_reference.faulty import VARIANTS

# These get their faults in `test_no_false_pass.py` and `vllm_releases/test_storage.py`.
NEED_A_SECOND_ENGINE = {"no-worse-than-the-base", "keys-isolate-models"}


def case_of(variant):
    return files.load(Path(__file__).parent / "cases" / f"{variant}.yaml")


def test_every_rule_has_a_faulty_variant():
    assert {v.rule for v in VARIANTS.values()} == set(RULES) - NEED_A_SECOND_ENGINE


def test_the_reference_exercises_every_rule_in_the_variants_cases(interpreter):
    exercised = set().union(*(interpreter().run(case_of(name)).exercised for name in VARIANTS))
    assert exercised == set(RULES) - {"device-portable", *NEED_A_SECOND_ENGINE}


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
        session = Session(Settings(subject=subject, device="sim-npu", out=tmp_path), supervisor)
        session.run_case(tmp_path, case_of("cuda-only"), optional=False)
        return session.report.verdict, {finding.rule for finding in session.report.findings}

    assert findings("reference") == ("pass", set())
    assert findings("reference:cuda-only") == ("fail", {"device-portable"})


@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if v.device == "sim"])
def test_each_variant_breaks_its_rule_in_a_case_where_the_reference_holds_it(interpreter, name):
    case, rule = case_of(name), VARIANTS[name].rule
    assert rule in [v.rule for v in interpreter(f"reference:{name}").run(case).violations]
    correct = interpreter().run(case)
    assert (correct.violations, correct.inconclusive) == ([], None)


def test_a_rule_that_cannot_see_its_fault_in_a_suite_has_not_held_there(interpreter):
    outcome = interpreter("reference:shared-event").run(case_of("never-hits"))
    assert outcome.stats["stores"]
    assert VARIANTS["shared-event"].rule not in outcome.exercised


def test_a_tail_that_is_stored_again_is_judged_before_the_drain(interpreter):
    case = case_of("tail-stored-twice")
    example = interpreter("reference:tail-stored-twice").start(case)
    for action in (*case.actions, Step(times=40)):
        example.apply(action)
    broken = [violation.rule for violation in example.violations]
    example.abandon()
    assert "tail-stored-once" in broken


def test_held_loads_can_complete_one_at_a_time(interpreter):
    prompts = [Submit(request=name, tokens=9) for name in "AB"]
    again = [Submit(request=name * 2, tokens=9, prefix=name) for name in "AB"]
    example = interpreter().start_empty("lifecycle", {}, ())
    for action in (*prompts, Step(times=9), Reset(), Hold(role="load"), *again, Step(times=3)):
        example.apply(action)
    loading = [list(example.driver.loading)]
    for _ in again:
        example.apply(ReleaseOne(role="load"))
        example.apply(Step(times=3))
        loading.append(list(example.driver.loading))
    assert loading == [["AA", "BB"], ["BB"], []]
    assert example.finish().violations == []


@pytest.mark.parametrize(("share", "is_blamed"), [(3 / 4, False), (1 / 4, True)])
def test_a_tier_is_judged_by_its_measured_size_unless_it_lacks_most_of_it(
    interpreter, share, is_blamed
):
    whole = interpreter()

    def engine(setup, bench):
        smaller = setup.model_copy(update={"host_blocks": int(setup.host_blocks * share)})
        return whole.subject.engine(smaller, bench)

    actions = [{"submit": {"request": "A", "tokens": 33}}]
    case = Case(format=1, suite="stores", setup={"host_blocks": 8}, actions=actions)
    outcome = replace(whole, subject=replace(whole.subject, engine=engine)).run(case)
    assert (bool(outcome.violations), bool(outcome.left_out)) == (is_blamed, not is_blamed)
