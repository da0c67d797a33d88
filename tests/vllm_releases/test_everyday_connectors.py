"""Correct code in an everyday style is never blamed, and the usual fault of that style is seen."""

import runpy
from pathlib import Path

import pytest
import yaml

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.core.errors import UsageError
from kvconform.report.text import summarise
from kvconform.runner.doctor import examine

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

VERDICTS = runpy.run_path(str(Path(__file__).parents[1] / "subjects" / "everyday_verdicts.py"))
STYLES, settings_of = VERDICTS["STYLES"], VERDICTS["settings_of"]
CASES = files.load_folder(files.BUNDLED / "shared_store")
SLOW = {"KeepsItsFirstPageSize"}  # it takes four processes
RARE = {"CountsItsJobs"}  # its threads lose an update in about one example of 15
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in STYLES]


@pytest.fixture
def searched(session):
    def search(name, faulty=False, examples=12, **more):
        run = session(**settings_of(name, faulty) | more, examples=examples, search="walker")
        run.run_all(CASES)
        return run.report

    return search


@pytest.mark.parametrize("name", NAMES)
def test_the_correct_form_passes(searched, name):
    report = searched(name)
    assert (report.verdict, report.stats.loads > 0) == ("pass", True)
    assert {finding.rule for finding in report.findings} <= VERDICTS["TRUE_WARNINGS"]


@pytest.mark.parametrize("name", NAMES)
def test_the_faulty_form_fails_by_its_rule(searched, name):
    report = searched(name, faulty=True, examples=72 if name in RARE else 24)
    assert {finding.rule for finding in report.findings if finding.fails} & STYLES[name][0]


def test_a_reused_buffer_is_explained(searched):
    finding = next(f for f in searched("StagesLoads", faulty=True, examples=2).findings if f.fails)
    assert "record_stream" in finding.evidence


def test_an_operator_without_a_twin_is_named(searched):
    report = searched("HasAnOperator", twins={})
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "torch.ops.everyday.to_host" in report.inconclusive[0]


def test_a_near_miss_suggests_the_setting(searched):
    finding = next(f for f in searched("Quantises", examples=1, lossy=False).findings if f.fails)
    assert "lossy = true" in finding.message


@pytest.mark.parametrize(
    ("name", "blind_spot"), [("ReadsThroughNumpy", "through numpy"), ("HasAnOperator", "its twin")]
)
def test_the_summary_names_a_blind_spot_that_the_connector_is_in(searched, name, blind_spot):
    assert blind_spot in " ".join(summarise(searched(name, examples=1)).split())


def test_what_is_left_out_is_neither_searched_nor_replayed(searched):
    report = searched("MakesItsOwnKeys", faulty=True, examples=24, leave_out=["multimodal"])
    assert (report.verdict, "the settings leave out multimodal" in report.reasons("left out")) == (
        "pass",
        True,
    )


def test_a_claim_that_cannot_be_judged_is_refused(searched):
    with pytest.raises(UsageError, match="declare `host_tier`"):
        searched("OnDisk", claims=["tail-stored-once"])


def offloading(session, extra, name="OffloadingConnector", module=None, **more):
    config = {"kv_connector": name, "kv_connector_extra_config": extra}
    config |= {"kv_connector_module_path": module} if module else {}
    return session(kv_transfer_config=config, vllm="0.36.0", **more)


def test_a_subclass_or_a_key_of_ones_own_keeps_the_host_tier_and_the_queue(session):
    extra = {"cpu_bytes_to_use": 1 << 30, "a_key_of_my_own": 1}
    for run in (offloading(session, extra), offloading(session, extra, "Own", "own_offloader")):
        assert ("host-tier" in run.subject.capabilities, "queue" in run.suites) == (True, True)


def test_a_declared_host_tier_is_sized_and_judged(session):
    extra = {"cpu_bytes_to_use": 1 << 30, "store_threshold": 0}
    assert "host-tier" not in offloading(session, extra).subject.capabilities
    tier = {"host_tier": {"size_key": "host_blocks", "unit": "blocks"}}
    run = offloading(session, {}, "TierOfItsOwn", "own_offloader", capabilities=tier, examples=8)
    run.run_all({})
    assert run.report.rules["store-only-valid-kv"] == "held"


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("HostDict", set()),
        ("ReadsKeysAndValuesApart", set()),
        ("NeverGivesUpItsFirstBlock", {"no-leak-at-rest"}),
    ],
)
def test_a_host_tier_is_judged_by_what_it_keeps_and_not_by_how_it_copies(
    session, tmp_path, name, broken
):
    tier = {"host_tier": {"size_key": "blocks", "unit": "blocks"}}
    run = offloading(session, {}, name, "host_dict", capabilities=tier, worker="fast")
    actions = [{"submit": {"request": "A", "tokens": 13}}]
    for blocks in (4, 64):
        case = Case(format=1, suite="stores", setup={"host_blocks": blocks}, actions=actions)
        run.run_case(tmp_path, case, optional=False)
    assert {finding.rule for finding in run.report.findings} == broken
    assert run.report.rules["stores-are-reachable"] == "held"


@pytest.mark.parametrize("name", ["HostDict", "CountsAUseOnlyOnce"])
def test_a_tier_may_count_a_use_until_its_request_ends_or_not(session, tmp_path, name):
    tier = {"host_tier": {"size_key": "blocks", "unit": "blocks"}}
    run = offloading(session, {}, name, "host_dict", capabilities=tier, worker="fast")
    actions = yaml.safe_load(
        """[submit: {request: A, tokens: 5, max_tokens: 14}, step, submit: {request: B, tokens: 5},
        step: {times: 20}, submit: {request: C, tokens: 13}, step: {times: 9}, reset,
        submit: {request: D, tokens: 5, prefix: A}]"""
    )
    case = Case(format=1, suite="lifecycle", setup={"host_blocks": 4}, actions=actions)
    run.run_case(tmp_path, case, optional=False)
    assert run.report.rules["evicts-least-recent"] == "held"


@pytest.mark.parametrize("name", ["HostDict", "ForgetsWhatTheDeviceServed"])
def test_a_local_hit_uses_the_tiers_copy_too(session, tmp_path, name):
    tier = {"host_tier": {"size_key": "blocks", "unit": "blocks"}}
    run = offloading(session, {}, name, "host_dict", capabilities=tier, worker="fast")
    actions = yaml.safe_load(
        """[submit: {request: A, tokens: 5}, step: {times: 9}, submit: {request: B, tokens: 13},
        step: {times: 9}, submit: {request: C, tokens: 5, prefix: A}, step: {times: 9},
        submit: {request: D, tokens: 5}, step: {times: 9}, reset,
        submit: {request: E, tokens: 5, prefix: A}]"""
    )
    case = Case(format=1, suite="lifecycle", setup={"host_blocks": 4}, actions=actions)
    run.run_case(tmp_path, case, optional=False)
    assert run.report.rules["evicts-least-recent"] == ("held" if name == "HostDict" else "broken")


_MISSED = pytest.mark.xfail(reason="the search shows only this connector's missing stores")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HostDict",
        pytest.param("ForgetsWhatTheDeviceServed", marks=_MISSED),
        "EvictsAPromptsStartFirst",
    ],
)
def test_a_search_shows_a_wrong_order_of_eviction(session, name):
    tier = {"host_tier": {"size_key": "blocks", "unit": "blocks"}}
    # About one example in a hundred has a full tier, no fault, and a prompt that shows the order.
    budget = {"search": "walker", "examples": 400, "worker": "fast"}
    run = offloading(session, {}, name, "host_dict", capabilities=tier, **budget)
    run.search("lifecycle")
    assert run.report.rules["evicts-least-recent"] == ("held" if name == "HostDict" else "broken")


@pytest.mark.parametrize("name", ["HostDict", "KnowsOnlyTheFirstTurn"])
def test_a_sessions_later_input_is_stored_too(session, tmp_path, name):
    tier = {"host_tier": {"size_key": "blocks", "unit": "blocks"}}
    run = offloading(session, {}, name, "host_dict", capabilities=tier, worker="fast")
    actions = yaml.safe_load(
        """[submit: {request: A, tokens: 5, streams: true}, step: {times: 9},
        append: {request: A, tokens: 8}, step: {times: 9}]"""
    )
    run.run_case(tmp_path, Case(format=1, suite="stores", actions=actions), optional=False)
    assert run.report.rules["computed-is-stored"] == ("held" if name == "HostDict" else "broken")


def test_the_doctor_does_not_accept_a_config_that_vllm_would_refuse(session):
    said = []
    assert examine(offloading(session, {"num_cpu_blocks": 5000}), said.append) == 3
    assert any("PROBLEM" in line and "cpu_bytes_to_use" in line for line in said)


def test_a_pair_runs_with_every_child_of_a_multi_connector(session):
    children = [{"kv_connector": name} for name in ("NixlConnector", "OffloadingConnector")]
    run = offloading(session, {"connectors": children}, "MultiConnector", examples=4)
    run.run_all({})
    assert ("prefill-decode" in run.subject.capabilities, run.report.stats.loads > 0) == (
        True,
        True,
    )


@pytest.mark.parametrize("name", ["Example", "HF3FSKV", "UMBPStore", "NixlPush", "NixlPull"])
def test_the_doctor_passes_a_connector_of_vllm(session, name):
    assert examine(session(subject=f"vllm:{name}Connector", vllm="0.36.0"), print) == 0


@pytest.mark.slow
def test_a_case_from_a_fresh_server_replays_on_one(session, searched, tmp_path):
    finding = next(f for f in searched("KeepsItsFirstPageSize", faulty=True).findings if f.fails)
    path, run = tmp_path / finding.case, session(**settings_of("KeepsItsFirstPageSize", True))
    assert run.run_case(path, files.load(path), optional=False).verdict == "fail"


@pytest.mark.slow
def test_a_server_that_keeps_its_page_size_gets_one_head_size(session):
    run = session(**settings_of("KeepsItsFirstPageSize", False))
    run.prove()
    assert run.subject.space.fixed["head_size"] == 2
