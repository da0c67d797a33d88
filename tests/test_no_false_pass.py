"""What a run saw or lost cannot end in a pass, and whatever is worse than the base is red."""

import contextlib
import dataclasses
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from kvconform.cases.actions import SUITES
from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature, without
from kvconform.config.settings import Settings
from kvconform.harness.drivers.audit import Audit
from kvconform.harness.drivers.driver import NotApplicable
from kvconform.process.supervisor import Supervisor
from kvconform.report import folder, junit, markdown
from kvconform.report.text import summarise
from kvconform.results.comparison import Comparison
from kvconform.results.report import Report, left_out, unexcused, unseen
from kvconform.rules.comparison import Measures, NoWorseThanTheBase
from kvconform.runner.session import Session

pytestmark = pytest.mark.xdist_group("no false pass")

MODULE = """
import regressions
def subject(): return regressions.beside(__file__)
def innocent(): return regressions.on_its_engine(__file__)
def smaller(): return regressions.beside(__file__, {lacks})
"""
ENGINES_FAULT = "hang:token_budget"  # which no round trip meets
WORSE = NoWorseThanTheBase.name


def case_of(setup=None, **request):
    submit = {"submit": {"request": "A", "tokens": 9} | request}
    return Case(format=1, suite="lifecycle", setup=setup, actions=[submit])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """A change and its base, each in one child for all the tests."""
    change, base = (tmp_path_factory.mktemp(name) for name in ("change", "base"))
    (change / "mine.py").write_text(MODULE.format(lacks=["load-failure"]))
    (base / "mine.py").write_text(MODULE.format(lacks=[]))
    env = {"PYTHONPATH": f"{change}:{Path(__file__).parent / 'subjects'}"}

    def open_session(faults, on_base=None, entries=(), subject="mine:subject", **options):
        (change / "faults").write_text(faults)
        (change / "struck").write_text("")
        (base / "faults").write_text(on_base or "")
        against = None if on_base is None else str(base)
        options = {"search": "walker", "examples": 16, "out": change / "out"} | options
        chosen = Settings(subject=subject, env=env, against=against, **options)
        return Session(chosen, supervisor, known_failures=entries)

    open_session.struck = lambda: set((change / "struck").read_text().split())
    with contextlib.closing(Supervisor()) as supervisor:
        yield open_session


def searched(run):
    run.search("lifecycle")
    return run.report


@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@example({"wrong-kv"}, set(), 0)
@example({"harness-error"}, {"base", "baseline", "leave_out"}, 0)
@example({"lost-check"}, {"baseline"}, 0)
@example({"wrong-kv", "lost-check"}, {"base", "leave_out"}, 0)
@given(
    faults=st.sets(st.sampled_from(["wrong-kv", "harness-error", "lost-check"]), min_size=1),
    excuses=st.sets(st.sampled_from(["base", "baseline", "leave_out"])),
    seed=st.integers(0, 1000),
)
def test_a_run_passes_only_if_all_that_it_saw_or_lost_is_accounted_for(
    session, faults, excuses, seed
):
    entry = Entry(subject="mine", rule="sync-load-before-use", case="listed")
    run = session(
        " ".join(f"{fault}:sync_load" for fault in faults),
        on_base="wrong-kv" * ("base" in excuses),
        entries=[(entry, case_of({"sync_load": True}))] * ("baseline" in excuses),
        subject="mine:smaller" if "lost-check" in faults else "mine:subject",
        leave_out=["fail_load"] * ("leave_out" in excuses),
        seed=seed,
        examples=10,
    )
    report, happened = searched(run), session.struck() | (faults & {"lost-check"})
    excused = {"wrong-kv"} if excuses & {"base", "baseline"} else set()
    excused |= {"lost-check"} if "leave_out" in excuses else set()
    if happened - excused:
        assert report.verdict != "pass"
    elif "baseline" not in excuses:  # an entry covers only the one way in which its case fails
        assert report.verdict == "pass"


def test_a_case_in_which_the_harness_raised_is_inconclusive_in_every_form(session):
    run = session("harness-error")
    assert run.run_case(Path("a.yaml"), case_of(), optional=True).verdict == "inconclusive"
    tests = ElementTree.fromstring(junit.render(run.report))
    assert tests.find("*/testcase[@name='a.yaml']/error") is not None


def test_an_audit_that_cannot_go_on_is_an_error_in_the_harness(interpreter, monkeypatch):
    def refuse(*arguments):
        raise NotApplicable("the name is taken")

    monkeypatch.setattr(Audit, "run", refuse)
    outcome = interpreter().run(case_of())
    assert (outcome.failed, "the name is taken" in outcome.inconclusive) == (False, True)


@pytest.mark.parametrize(
    ("condition", "case"),
    [
        ("adapter", case_of(adapter="x")),
        ("submit.priority", case_of(priority=1)),
        ("max_tokens", case_of(max_tokens=2)),
        ("on_load_failure", case_of({"on_load_failure": "fail"})),
        ("chunk_limit", case_of({"chunk_limit": 5})),
        ("max_running", case_of({"max_running": 1})),
    ],
)
def test_an_entry_excuses_only_a_hang_that_needs_what_its_case_needs(session, condition, case):
    entries = [(Entry(subject="mine", rule="eventually-completes", case="listed"), case)]
    report = searched(session(f"hang:{condition} hang", entries=entries, examples=4))
    assert (report.verdict, report.suppressed) == ("fail", {})


@pytest.mark.parametrize(("tokens", "conditions"), [(1, None), (9, ["submit.priority"])])
def test_an_entry_with_a_workload_still_excuses_its_own_hang(session, tokens, conditions):
    entry = Entry(subject="mine", rule="eventually-completes", case="listed", conditions=conditions)
    entries = [(entry, case_of(tokens=tokens, priority=1))]
    report = searched(session("hang:submit.priority", entries=entries, examples=8))
    assert ([f for f in report.findings if f.fails], report.suppressed["listed"] > 0) == ([], True)


def test_every_key_and_argument_is_a_condition_that_can_be_taken_away():
    setup = {
        "eviction": "arc",
        "dtype": "float32",
        "token_budget": 7,
        "groups": [{}, {"window": 5}],
    }
    actions = yaml.safe_load(
        """[submit: {request: A, tokens: 3, max_tokens: 2, salt: x}, step: {times: 2}, reset,
        hold: {role: load}, abort: {request: A, error: true}, sleep: {external: true}]"""
    )
    case, place = Case(format=1, suite="lifecycle", setup=setup, actions=actions), ("", "", "")
    conditions = Signature.of(place, case).conditions
    assert conditions == {
        *("eviction", "dtype", "token_budget", "groups", "window"),
        *("submit.tokens", "submit.max_tokens", "salt", "reset", "hold load"),
        *("abort", "abort.error", "sleep", "external reset"),
    }
    for condition in conditions:
        assert condition not in Signature.of(place, without(case, [condition])).conditions
    assert SUITES["lifecycle"].setup(**without(case, conditions).setup) == SUITES["stores"].setup()


@pytest.mark.parametrize(("fault", "said"), [("no-hits", "overall"), ("no-hits:priority", "")])
def test_hits_that_fall_by_a_fifth_fail_the_run(session, fault, said):
    report = searched(session(fault, on_base="", examples=80))
    assert report.verdict == "fail"
    assert any("hits fell by" in line and said in line for line in report.worse_than_base)
    worse = next(finding for finding in report.findings if finding.rule == WORSE)
    assert (worse.warning, worse.new, worse.actions) == (True, True, 1)
    assert "--against" in worse.replay
    for text in (summarise(report), markdown.render(report), junit.render(report)):
        assert "hits fell by" in text


def test_a_fall_under_one_feature_is_not_hidden_by_the_others():
    counts = Comparison(
        examples={"overall": 100, "window": 5, "abort": 2},
        with_fewer_hits={"overall": 5, "window": 3, "abort": 2},
        hit_tokens={"overall": 950, "window": 40, "abort": 0},
        hit_tokens_on_base={"overall": 1000, "window": 50, "abort": 40},
        exercised_on_base={"failure-in-time": 3},
    )
    hits, rule = counts.regressions(["failure-in-time", "slot-ownership"])
    assert ("20% with window" in hits, rule.startswith("failure-in-time")) == (True, True)


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({}, None),
        ({"hit_tokens": {"A": 4, "only here": 99}}, "hits"),
        ({"requests_failed": 1}, "failed requests"),
        ({"pages_stored": 9}, "stores"),
        ({"pages_stored": 9, "hit_tokens": {"A": 12}}, None),
    ],
)
def test_what_counts_as_worse(changes, detail):
    base = Measures({"A": 8}, pages_stored=4)
    violation = NoWorseThanTheBase.judge(dataclasses.replace(base, **changes), base, "mine")
    assert (violation and violation.detail) == detail


def test_a_warning_of_the_base_is_marked_and_equal_code_is_no_worse(session):
    run = session("no-hits:priority", on_base="no-hits:priority")
    run.run_case(Path("a.yaml"), case_of({"priority": True}), optional=False)
    report = searched(run)
    assert (report.verdict, report.rules[WORSE]) == ("pass", "held")
    assert {(f.warning, f.preexisting, f.new) for f in report.findings} == {(True, True, False)}


def test_the_report_says_which_cases_the_change_has_fixed(session):
    run = session("", on_base="hang:adapter")
    for name, case in (("fixed.yaml", case_of(adapter="x")), ("other.yaml", case_of())):
        run.run_case(Path(name), case, optional=False)
    assert (run.report.verdict, run.report.fixed) == ("pass", ["fixed.yaml"])
    assert "FIXED fixed.yaml no longer breaks eventually-completes" in summarise(run.report)


@pytest.mark.parametrize(("on_base", "verdict"), [("", "fail"), (ENGINES_FAULT, "pass")])
def test_with_a_base_a_fault_of_the_engine_is_new_or_pre_existing(session, on_base, verdict):
    run = session(ENGINES_FAULT, on_base=on_base, subject="mine:innocent")
    run.run_case(Path("a.yaml"), case_of({"token_budget": 7}), optional=False)
    [finding] = run.report.findings
    assert (finding.preexisting or finding.suspect == "engine", run.report.verdict) == (
        True,
        verdict,
    )
    report = searched(session(ENGINES_FAULT, on_base, subject="mine:innocent", examples=2))
    assert any(finding.fails for finding in report.findings) == (verdict == "fail")


def test_a_fault_of_the_engine_that_ends_most_examples_leaves_no_pass(session):
    report = searched(session(ENGINES_FAULT, subject="mine:innocent", examples=3))
    assert (report.verdict, report.findings[0].warning) == ("inconclusive", True)
    assert any("of 3 examples early" in reason for reason in report.inconclusive)


def test_a_feature_that_only_the_base_has_fails_until_it_is_left_out(session):
    report = searched(session("", on_base="", subject="mine:smaller", examples=4))
    assert report.worse_than_base[0].startswith("fail_load could be checked on the base only")
    meant = session("", on_base="", subject="mine:smaller", examples=4, leave_out=["fail_load"])
    assert searched(meant).verdict == "pass"


def test_every_gap_reaches_every_form_of_the_report_and_is_read_back(tmp_path):
    gaps = [*left_out("no rank"), *unseen("native copies"), *unexcused("no load")]
    report = Report(not_checked=gaps, notes=["a remark"])
    folder.write(report, tmp_path)
    for name in ("report.json", "report.html", "summary.md", "junit.xml"):
        assert all(gap.reason in (tmp_path / name).read_text() for gap in gaps)
    assert (Report.read(tmp_path / "report.json"), report.verdict) == (report, "inconclusive")


def test_a_tier_that_cannot_be_probed_has_not_held_for_leaks(interpreter):
    seen = interpreter()
    capabilities = {*seen.subject.capabilities} - {"host-tier"}
    hidden = dataclasses.replace(
        seen, subject=dataclasses.replace(seen.subject, capabilities=capabilities)
    )
    assert "no-leak-at-rest" in seen.run(case_of()).exercised
    outcome = hidden.run(case_of())
    assert "no-leak-at-rest" not in outcome.exercised
    assert any(reason.startswith("no-leak-at-rest") for reason in outcome.exemptions)


def test_a_death_while_the_subject_is_probed_is_not_forgotten(kvconform):
    run = kvconform("run", "planted:dies_in_its_first_process", "--no-cases", "--examples=4")
    assert (run.status, "while it was probed" in run.report["inconclusive"][0]) == (3, True)
