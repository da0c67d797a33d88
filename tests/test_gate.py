"""A new bug never passes, and an old one never fails."""

import contextlib
import dataclasses
import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature, without
from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.results.messages import Search
from kvconform.runner.session import Session
from kvconform.triage.allowance import Allowance
from kvconform.triage.triage import Triage

SWITCHES = ["priority", "offload_decode", "async_scheduling"]
SEARCH = ("--suite=lifecycle", "--no-cases", "--search=walker", "--examples=25")


def case_with(switch=None, tokens=3):
    actions = [{"submit": {"request": "A", "tokens": tokens}}]
    return {
        "format": 1,
        "suite": "lifecycle",
        "setup": switch and {switch: True},
        "actions": actions,
    }


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Runs a search on `planted`, always in the same child. Returns its report and what struck."""
    folder = tmp_path_factory.mktemp("planted")
    environment = {"PLANTED": str(folder), "PYTHONPATH": str(Path(__file__).parent / "subjects")}

    def run(bugs, listed, **options):
        (folder / "bugs").write_text(" ".join(bugs))
        (folder / "struck").write_text("")
        rule = "eventually-completes" if "stall" in bugs else "no-crash-on-legal-input"
        entries = [
            (Entry(subject="planted", rule=rule, case=bug), Case(**case_with(bug)))
            for bug in listed
        ]
        chosen = Settings(subject="planted:subject", env=environment, out=folder, **options)
        session = Session(chosen, supervisor, known_failures=entries)
        session.search("lifecycle")
        return session.report, set((folder / "struck").read_text().split())

    with contextlib.closing(Supervisor()) as supervisor:
        yield run


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@example({*SWITCHES, "long", "stall"}, set(SWITCHES), {"examples": 12}, 0)
@example({*SWITCHES, "stall"}, set(SWITCHES), {"examples": 12}, 0)
@given(
    bugs=st.sets(st.sampled_from([*SWITCHES, "long"])),
    listed=st.sets(st.sampled_from(SWITCHES)),
    budget=st.fixed_dictionaries({"examples": st.integers(1, 16)})
    | st.fixed_dictionaries({"seconds": st.sampled_from([0.01, 0.2])}),
    seed=st.integers(0, 1000),
)
def test_a_run_fails_exactly_if_a_bug_struck_that_no_entry_lists(
    planted, bugs, listed, budget, seed
):
    report, struck = planted(bugs, listed, search="walker", seed=seed, **budget)
    assert (report.verdict == "fail") == bool(struck - listed)
    assert set(report.fixed) == listed - bugs
    assert all(report.rules[rule] == "broken" for rule in report.violations)
    if report.verdict != "fail":
        assert report.violations.total() == report.suppressed.total()


def test_with_no_time_left_to_reduce_a_second_bug_in_one_place_is_still_reported(
    interpreter, tmp_path, monkeypatch
):
    monkeypatch.setenv("PLANTED", str(tmp_path))
    with_bugs = runpy.run_path(str(Path(__file__).parent / "subjects" / "planted.py"))["with_bugs"]
    faulty = dataclasses.replace(interpreter(), subject=with_bugs(lambda: SWITCHES))
    search = Search(campaign="", suite="lifecycle", method="walker", seed=0, known=[])
    monkeypatch.setattr(Allowance, "is_out_of_time", True)
    triage = Triage(faulty, lambda message: None, search)
    for switch in ("priority", "priority", "offload_decode"):
        triage.take(faulty.run(Case(**case_with(switch))))
    assert [k.signature.features for k in triage.known] == [{"priority"}, {"offload_decode"}]


@pytest.mark.parametrize("with_cases", [[], ["priority"], ["priority", "offload_decode"]])
def test_a_warning_does_not_hide_another_bug_in_its_place(kvconform, user_folder, with_cases):
    (user_folder / "kvconform_cases").mkdir()
    for switch in with_cases:
        for tokens in (9, 13):
            path = user_folder / "kvconform_cases" / f"{switch}-{tokens}.yaml"
            path.write_text(yaml.dump(case_with(switch, tokens)))
    effort = "--seconds=0" if len(with_cases) == 2 else "--examples=25"
    run = kvconform("run", "planted:never_hits_under_a_switch", "--suite=lifecycle", effort)
    misses = [f for f in run.report["findings"] if f["rule"] == "stores-are-reusable"]
    shown = sorted(f["features"] for head in misses for f in (head, *head["others"]))
    assert (run.status, shown) == (0, [["offload_decode"], ["priority"]])


def test_a_baseline_made_from_a_run_lets_that_run_pass_also_after_a_rename(kvconform, user_folder):
    (user_folder / "bugs").write_text("priority async_scheduling version=0.35.0")
    assert kvconform("baseline", "planted:subject", *SEARCH).status == 0
    (user_folder / "bugs").write_text("priority async_scheduling renamed version=dev")
    run = kvconform("run", "planted:subject", *SEARCH)
    assert (run.status, run.report["fixed"], len(run.report["suppressed"])) == (0, [], 2)
    (user_folder / "bugs").write_text("priority async_scheduling long version=dev")
    assert kvconform("baseline", "planted:subject", *SEARCH).status == 0
    entries = yaml.safe_load((user_folder / "kvconform-baseline.yaml").read_text())["failures"]
    assert [entry.get("vllm") for entry in entries][:3] == ["==0.35.*", "==0.35.*", None]


@pytest.fixture
def listing_priority(user_folder):
    (user_folder / "known.yaml").write_text(yaml.dump(case_with("priority")))
    entry = {"subject": "planted", "rule": "no-crash-on-legal-input", "case": "known.yaml"}
    (user_folder / "kvconform-baseline.yaml").write_text(
        yaml.dump({"format": 1, "failures": [entry]})
    )


@pytest.mark.usefixtures("listing_priority")
def test_a_named_case_is_suppressed_only_by_its_own_entry(kvconform, user_folder):
    (user_folder / "bugs").write_text("priority")
    (user_folder / "kvconform_cases").mkdir()
    (user_folder / "kvconform_cases" / "mine.yaml").write_text(yaml.dump(case_with("priority", 4)))
    options = ("planted:subject", "--suite=lifecycle", "--seconds=0")
    run = kvconform("run", *options)
    assert (run.status, "`kvconform baseline` refreshes" in " ".join(run.stdout.split())) == (
        1,
        True,
    )
    assert (kvconform("baseline").status, kvconform("run", *options).status) == (0, 0)


@pytest.mark.usefixtures("listing_priority")
def test_a_case_that_fails_in_another_way_is_not_fixed(kvconform, user_folder):
    (user_folder / "bugs").write_text("priority stall")
    run = kvconform("run", "planted:subject", "--no-cases", "--examples=1")
    assert (run.status, run.report["fixed"], run.report["changed"]) == (1, [], ["known.yaml"])
    assert "A waits to be scheduled" in run.stdout


@pytest.fixture
def checkouts(user_folder):
    def write(before, after):
        for folder, bugs in ((user_folder / "base" / "src", before), (user_folder, after)):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "mine.py").write_text(
                f"import planted\ndef subject(): return planted.with_bugs({bugs!r}.split)"
            )

    return write


def test_what_fails_alike_on_the_base_passes(kvconform, checkouts):
    checkouts("priority async_scheduling", "async_scheduling renamed")
    run = kvconform("run", "mine:subject", "--against=base", *SEARCH, "--suite=stores")
    [finding] = run.report["findings"]
    assert (run.status, finding["baselined"], finding["preexisting"]) == (0, True, True)
    assert run.report["suppressed"]["the base"] == sum(run.report["violations"].values()) > 1


def test_a_new_bug_in_the_place_of_an_old_one_stays_new_through_reducing(kvconform, checkouts):
    checkouts("long", "long async_scheduling")
    # Few examples stay short throughout, and the base fails on all others.
    run = kvconform("run", "mine:subject", "--against=base", *SEARCH, "--examples=60")
    [new] = [finding for finding in run.report["findings"] if not finding["baselined"]]
    assert (run.status, new["features"]) == (1, ["async_scheduling"])


def test_a_base_without_the_connector_is_refused(kvconform, checkouts, user_folder):
    checkouts("", "long")
    (user_folder / "empty").mkdir()
    for base in ("empty", "."):
        run = kvconform("run", "mine:subject", "--against", base, *SEARCH)
        assert (run.status, "nor another copy of the connector" in run.stderr) == (2, True)


def test_only_a_deliberate_error_at_start_up_is_a_refusal(kvconform):
    slip = kvconform("run", "planted:slips_on_hybrid_models", *SEARCH)
    assert (slip.status, "IndexError" in slip.report["findings"][0]["message"]) == (1, True)
    refusal = kvconform("run", "planted:refuses_large_blocks", *SEARCH, "-v")
    assert (refusal.status, "blocks are too large" in refusal.stdout) == (0, True)


def test_a_refusal_that_the_base_does_not_make_fails_unless_it_is_left_out(
    kvconform, checkouts, user_folder
):
    checkouts("", "refuses-priority")
    run = kvconform("run", "mine:subject", "--against=base", *SEARCH)
    [finding] = run.report["findings"]
    assert (run.status, finding["setup"]) == (1, {"priority": True})
    assert "ValueError: no priority" in finding["message"]
    assert kvconform(*shlex.split(finding["replay"])[1:]).status == 1
    (user_folder / "kvconform.toml").write_text('leave_out = ["priority"]')
    assert kvconform("run", "mine:subject", "--against=base", *SEARCH).status == 0


def test_a_refusal_that_the_base_makes_too_is_no_finding(kvconform, checkouts):
    checkouts("refuses-priority", "refuses-priority")
    run = kvconform("run", "mine:subject", "--against=base", *SEARCH, "--strict", "-v")
    assert (run.status, run.report["findings"]) == (0, [])
    assert "ValueError: no priority" in run.stdout


def test_an_old_verdict_does_not_outlive_a_run_that_broke_off(kvconform):
    for broken in (["--seconds=-1"], ["absent:subject"]):
        assert kvconform("run", "--suite=ring", "--seconds=0").report["verdict"] == "pass"
        run = kvconform("run", *broken)
        assert (run.status, run.report["verdict"]) == (2, "inconclusive")
        assert "INCONCLUSIVE" in (run.out / "summary.md").read_text()


def test_a_known_hang_that_stops_the_search_is_no_pass(kvconform, user_folder):
    options = ("misbehaving:blocks", "--no-cases", "--watchdog=1", "--examples=5")
    assert kvconform("baseline", *options).status == 0
    run = kvconform("run", *options)
    assert (run.status, "the rest was left out" in run.report["inconclusive"][0]) == (3, True)


def test_a_seed_fixes_the_prompts_of_a_connector_that_keeps_state(kvconform):
    def finding():
        return kvconform("run", "planted:trips_on_some_keys", *SEARCH).report["findings"][0]

    first = finding()
    assert (finding()["message"], first["rate"]) == (first["message"], None)
    again = kvconform(
        "replay", Path("kvconform-out", first["case"]), "--subject=planted:trips_on_some_keys"
    )
    assert again.report["findings"][0]["message"] == first["message"]


def test_a_finding_that_does_not_come_back_says_so(kvconform, user_folder):
    (user_folder / "a.yaml").write_text(yaml.dump(case_with() | {"setup": {"max_model_len": 99}}))
    run = kvconform("replay", "a.yaml", "--subject=planted:fails_once")
    assert (run.status, run.report["findings"][0]["rate"]) == (1, "0 of 3")


def test_a_reset_of_both_kinds_may_meet_an_entry_for_either():
    def case(**reset):
        return Case(format=1, suite="lifecycle", actions=[{"reset": reset}])

    both, place = case(external=True, running=True), ("rule", "where", "")
    for entry, other in ((case(running=True), "external"), (case(external=True), "forced")):
        assert Signature.of(place, entry).subsumes(Signature.of(place, both))
        assert without(both, [f"{other} reset"]) == entry


def test_garbage_is_collected_between_examples_and_never_within_one(kvconform, user_folder):
    run = kvconform("run", "planted:trips_on_a_collection", "--no-cases", "--examples=40")
    assert (run.status, run.report["findings"]) == (0, [])
    still_alive = [int(line) for line in (user_folder / "cycles").read_text().split()]
    assert still_alive != sorted(still_alive)  # not after each example, but now and then
