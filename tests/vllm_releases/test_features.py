"""Each cache layout and each way to control an engine passes a correct connector, and catches a
fault that nothing else brings out."""

import runpy
from pathlib import Path

import pytest
from written_cases import case_of

from kvconform.cases.signature import without

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

settings_of = runpy.run_path(str(Path(__file__).parents[1] / "subjects" / "everyday_verdicts.py"))[
    "settings_of"
]
PROMPT = "[submit: {request: A, tokens: 16, max_tokens: 2}]"
SESSION = """[submit: {request: A, tokens: 6, max_tokens: 2, streams: true}, step: {times: 6},
    submit: {request: B, tokens: 1}, step, append: {request: A, tokens: 7}, step: {times: 6}]"""
SLEEP = """[submit: {request: A, tokens: 17, max_tokens: 9}, hold: {role: store}, step, sleep, step,
    release: {role: store}, step: {times: 4}, resume]"""
PARTIAL_HIT = """[submit: {request: A, tokens: 11}, step: {times: 9},
    submit: {request: B, tokens: 11, prefix: A}]"""
KILL = "[submit: {request: A, tokens: 9}, step, kill]"
WRONG_KV, CRASH = "loaded-kv-correct", "no-crash-on-legal-input"
CHUNKED = "{groups: [{}, {attention_chunk: 12}]}"
WITHIN_A_BLOCK = "{groups: [{}, {state: true}], match_unit: 2}"
FAULTS = {
    "TakesChunksForOneBlock": (CHUNKED, PROMPT, "attention_chunk", WRONG_KV),
    "AssertsThatNoGroupIsChunked": (CHUNKED, PROMPT, "attention_chunk", CRASH),
    "HitsTheWholePrompt": (
        "{groups: [{}, {circular: true}]}",
        "[submit: {request: A, tokens: 16}, step: {times: 6}, reset,"
        " submit: {request: B, tokens: 16, prefix: A}]",
        "circular",
        WRONG_KV,
    ),
    "ForgetsTheIndexer": ("{mla: true, indexer_bytes: 24}", PROMPT, "indexer_bytes", WRONG_KV),
    "ForgetsTheScales": ("{quantised: true}", PROMPT, "quantised", WRONG_KV),
    "TakesKernelBlocksForBlocks": (
        "{kernel_block_size: 2, kv_heads: 2, head_major: true}",
        PROMPT,
        "kernel_block_size",
        "load-what-was-granted",
    ),
    "TakesStagesForEqual": ("{stages: 2, layers: 3}", PROMPT, "stages", WRONG_KV),
    "KeepsASessionsLastToken": ("{offload_decode: true}", SESSION, "streams", WRONG_KV),
    "ForgetsItsCachesInSleep": ("{}", SLEEP, "sleep", CRASH),
    "RemovesItsFileOnlyAtShutdown": ("{}", KILL, "kill", "no-leak-at-rest"),
}


@pytest.mark.parametrize("connector", FAULTS)
def test_the_fault_shows_only_with_its_feature(broken_rules, connector):
    setup, actions, feature, rule = FAULTS[connector]
    case = case_of(setup, actions)
    declared = {"model": {"stages": 2}} if feature == "stages" else {}
    assert broken_rules(case, connector, **declared) == {rule}
    assert broken_rules(without(case, [feature]), connector) == set()


@pytest.mark.parametrize("worker", ["fast", "real"])
@pytest.mark.parametrize(
    ("setup", "actions"),
    [
        *dict.fromkeys(fault[:2] for fault in FAULTS.values()),
        ("{mla: true, groups: [{}, {window: 6}, {state: true}]}", PROMPT),
        ("{}", SLEEP.replace("sleep", "pause")),
    ],
)
def test_a_correct_connector_passes(broken_rules, setup, actions, worker):
    assert broken_rules(case_of(setup, actions), subject="vllm:reference", worker=worker) == set()


@pytest.mark.parametrize(
    ("connector", "setup", "rule"),
    [
        ("KeepsAStateWithoutItsPartialBlock", WITHIN_A_BLOCK, "matches-local-hits"),
        ("CopiesEachBlockTwice", "{}", "stores-are-reachable"),
    ],
)
def test_waste_within_a_block_or_within_a_copy_is_seen(broken_rules, connector, setup, rule):
    case = case_of(setup, PARTIAL_HIT)
    assert broken_rules(case, connector, claims=[rule]) == {rule}
    for correct in ("vllm:SimpleCPUOffloadConnector", "vllm:reference"):
        assert broken_rules(case, subject=correct, claims=[rule]) == set()


def test_a_pin_shows_in_a_tier_that_is_too_large_to_fill(broken_rules):
    case = case_of("{groups: [{}, {state: true}]}", PROMPT)
    assert broken_rules(case, "PinsEachHitTwice", strict=True) == {"no-leak-at-rest"}
    assert broken_rules(case, "PinsEachHitTwice") == set()
    assert broken_rules(case, "RefusesEveryReset", strict=True) == set()
    assert (
        broken_rules(case, "PinsEachHitTwice", strict=True, leave_out=["external reset"]) == set()
    )
    assert broken_rules(case, subject="vllm:SimpleCPUOffloadConnector", strict=True) == set()


@pytest.mark.parametrize("setup", ["ranks: 1", "ranks: 2", "ranks: 2, mla: true"])
def test_the_host_tier_has_all_its_blocks_on_each_rank(broken_rules, setup):
    """The prompts fill over half of it, and leave the room in which the rules expect every hit."""
    prompts = [{"submit": {"request": name, "tokens": 17}} for name in "ABCDEF"]
    case = case_of(f"{{{setup}, host_blocks: 40, max_model_len: 20, max_running: 1}}", str(prompts))
    assert broken_rules(case, subject="vllm:OffloadingConnector", strict=True) == set()


def test_a_deferred_lookup_that_is_never_made_again_is_not_the_connectors_hang(session, tmp_path):
    """B and C hang in the scheduler, and take all the running slots."""
    case = case_of(
        "{groups: [{}, {state: true}], max_running: 2, match_unit: 2,"
        " draft_tokens: 2, multi_module_draft: true}",
        """[submit: {request: A, tokens: 4}, submit: {request: B, tokens: 5},
        submit: {request: C, tokens: 13, prefix: A}, submit: {request: D, tokens: 4, prefix: C}]""",
    )
    run = session(subject="vllm:OffloadingConnector", vllm="0.36.0")
    run.run_case(tmp_path, case, optional=False)
    [finding] = run.report.findings
    assert (finding.rule, finding.suspect) == ("eventually-completes", "engine")
    assert "D waits to be scheduled; last came a lookup" in finding.evidence


def test_a_lazy_tier_stores_what_the_device_evicts(broken_rules):
    case = case_of(
        "{lazy: true, max_model_len: 32, spare_blocks: 0}",
        "[submit: {request: A, tokens: 29}, step: {times: 9}, submit: {request: B, tokens: 29}]",
    )
    claims = {"claims": ["computed-is-stored"]}
    assert broken_rules(case, "LooksAtNoFreeBlock", **claims) == {"computed-is-stored"}
    assert broken_rules(case, subject="vllm:SimpleCPUOffloadConnector", **claims) == set()


def test_a_victim_resumes_from_a_tier_that_stores_on_preemption(broken_rules):
    case = case_of(
        "{store_trigger: on_preemption, max_model_len: 24, spare_blocks: 0}",
        str([{"submit": {"request": name, "tokens": 10, "max_tokens": 12}} for name in "AB"]),
    )
    claims = {"claims": ["computed-is-stored"]}
    assert broken_rules(case, "StoresNoVictim", **claims) == {"computed-is-stored"}
    assert broken_rules(case, subject="vllm:OffloadingConnector", **claims) == set()


@pytest.mark.parametrize("worker", ["fast", "real"])
def test_a_disk_tier_serves_what_the_host_tier_has_evicted(broken_rules, worker):
    case = case_of(
        "{disk_tier: true, host_blocks: 8}",
        "[submit: {request: A, tokens: 9}, step: {times: 9}, reset: {external: true}]",
    )
    options = {"claims": ["stores-are-reusable"], "worker": worker}
    assert broken_rules(case, "ReadsNoFileAfterAReset", **options) == {"stores-are-reusable"}
    no_reset = case.model_copy(update={"actions": case.actions[:-1]})
    assert broken_rules(no_reset, "ReadsNoFileAfterAReset", **options) == set()
    assert broken_rules(case, subject="vllm:OffloadingConnector", **options) == set()


def test_groups_that_vllm_merges_do_not_look_like_a_tier_that_has_lost_room(broken_rules):
    case = case_of("{groups: [{}, {}], host_blocks: 8}", "[submit: {request: A, tokens: 9}]")
    assert broken_rules(case, subject="vllm:SimpleCPUOffloadConnector") == set()


def test_a_bare_assertion_about_an_undeclared_feature_is_a_refusal(session, tmp_path):
    config = {"kv_connector": "AssertsNoDrafts", "kv_connector_module_path": "feature_connectors"}
    run = session(kv_transfer_config=config, vllm="0.36.0", worker="fast")
    case = case_of("{groups: [{}, {window: 6}], retention: true}", PROMPT)
    assert run.run_case(tmp_path, case, optional=True).verdict == "pass"
    case = case_of("{groups: [{}, {window: 6}], draft_tokens: 1}", PROMPT)
    assert run.run_case(tmp_path, case, optional=True).verdict == "skipped"


def test_a_connector_may_clear_up_after_a_killed_engine(broken_rules):
    assert broken_rules(case_of("{}", KILL), "RemovesOlderFiles") == set()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_file_that_was_half_written_at_a_kill_is_not_served(broken_rules, is_faulty):
    actions = "[hold: {role: file}, submit: {request: A, tokens: 9}, step: {times: 2}, %s]"
    settings = settings_of("WritesInTheBackground", is_faulty)
    assert bool(broken_rules(case_of("{}", actions % "kill"), **settings)) == is_faulty
    assert broken_rules(case_of("{}", actions % "restart"), **settings) == set()


def test_the_report_says_what_of_the_connector_ran(session, tmp_path):
    config = {
        "kv_connector": "ForgetsItsCachesInSleep",
        "kv_connector_module_path": "feature_connectors",
    }
    run = session(kv_transfer_config=config, vllm="0.36.0")
    hook = "ForgetsItsCachesInSleep.unregister_kv_caches"
    run.run_case(tmp_path, case_of("{}", PROMPT), optional=False)
    before = run.report.coverage["feature_connectors.py"]
    run.run_case(tmp_path, case_of("{}", SLEEP), optional=False)
    after = run.report.coverage["feature_connectors.py"]
    assert set(before.never_entered) - set(after.never_entered) == {hook}
    assert len(before.missed_lines) - len(after.missed_lines) == 1


def test_a_failure_that_needs_only_the_reset_in_a_sleep_is_reduced_to_that(session, tmp_path):
    actions = """[submit: {request: A, tokens: 9}, step: {times: 6}, sleep: {external: true},
        resume, submit: {request: B, tokens: 9, prefix: A}]"""
    run = session(subject="vllm:reference:survives-reset", vllm="0.36.0")
    run.run_case(tmp_path, case_of("{}", actions), optional=False, reduce=True)
    assert [finding.needs for finding in run.report.findings] == [["external reset"]]
