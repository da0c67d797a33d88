"""vLLM's P/D connectors pass with each proxy, topology and network fault, and each of those
brings out a fault that nothing else does."""

import pytest
from written_cases import case_of

from kvconform.cases.signature import without

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

WRONG_KV, CRASH = "loaded-kv-correct", "no-crash-on-legal-input"
A = "submit: {request: A, tokens: 14, max_tokens: 3}"
PROMPT = "[submit: {request: A, tokens: 16, max_tokens: 2}]"
FAULTS = [
    (
        "RemembersAnExternalId",
        "{reused_ids: true}",
        f"[{A}, submit: {{request: B, tokens: 14}}]",
        "reused_ids",
    ),
    (
        "AssertsANewExternalId",
        "{}",
        f"[{A}, hold: {{role: load}}, step: {{times: 3}}, retry: {{request: A}}]",
        "retry",
    ),
    ("AssertsTheSamePrompt", "{appends_first_token: true}", f"[{A}]", "appends_first_token"),
    (
        "AssertsOneDecoder",
        "{decoders: 2}",
        f"[{A}, submit: {{request: B, tokens: 9, engine: 1}}]",
        "decoders",
    ),
    (
        "TakesAllBlocksForItsOwnSize",
        "{prefill_block_size: 2, head_major: true}",
        f"[{A}]",
        "prefill_block_size",
    ),
    (
        "HandsBackInReverse",
        "{bidirectional: true}",
        "[submit: {request: A, tokens: 3, max_tokens: 14}, step: {times: 20},"
        " submit: {request: B, tokens: 22, prefix: A}]",
        "bidirectional",
    ),
    (
        "HidesFailedReads",
        "{}",
        f"[fail_message: {{how: lost}}, {A}, wait: {{seconds: 9}}]",
        "fail_message",
    ),
]


@pytest.mark.parametrize(("connector", "setup", "actions", "feature"), FAULTS)
def test_the_fault_shows_only_with_its_feature(broken_rules, connector, setup, actions, feature):
    case = case_of(setup, actions)
    assert broken_rules(case, connector) & {
        WRONG_KV,
        CRASH,
        "failure-in-time",
        "load-what-was-granted",
    }
    assert broken_rules(without(case, [feature]), connector) == set()
    assert broken_rules(case, subject="vllm:NixlConnector") == set()


@pytest.mark.parametrize("connector", ["NixlConnector", "MooncakeConnector"])
@pytest.mark.parametrize(
    "setup",
    [
        "{kv_checksum: true}",
        "{draft_tokens: 2, drafter_kv: true}",
        "{ranks: 2, single_decoder: true}",
        "{ranks: 2, single_prefiller: true}",
    ],
)
def test_the_decode_engine_gets_its_kv_from_the_prefill_engine(session, tmp_path, connector, setup):
    run = session(subject=f"vllm:{connector}", vllm="0.36.0")
    assert run.run_case(tmp_path, case_of(setup, PROMPT), optional=False).verdict == "pass"
    assert run.report.stats.stores  # after a failed handshake, it would only be computed again


def test_a_logged_refusal_does_not_hide_wrong_kv(broken_rules):
    case = case_of("{prefill_block_size: 2, head_major: true}", PROMPT)
    assert broken_rules(case, "LogsARefusalAndReadsInReverse") == {WRONG_KV}


def test_a_checksum_notices_a_corrupted_transfer(broken_rules):
    case = case_of("{kv_checksum: true}", f"[corrupt_transfer, {A}, step: {{times: 6}}]")
    assert broken_rules(case, subject="vllm:NixlConnector") == set()
    assert broken_rules(case, "IsNotVerified") == {WRONG_KV}


def test_a_load_may_fill_what_a_window_lacks_of_the_local_hit(broken_rules):
    case = case_of(
        "{groups: [{}, {window: 6}, {state: true}], max_model_len: 32, spare_blocks: 2,"
        " token_budget: 7}",
        """[submit: {request: B, tokens: 31, max_tokens: 3}, submit: {request: D, tokens: 27},
        submit: {request: E, tokens: 27, prefix: B}]""",
    )
    assert "load-what-was-granted" not in broken_rules(case, subject="vllm:MooncakeConnector")


@pytest.mark.parametrize(
    "trouble",
    [
        "stall: {side: decode, seconds: 3}",
        "stall: {side: prefill, seconds: 45}",
        "disconnect: {seconds: 45}",
    ],
)
@pytest.mark.parametrize("setup", ["{}", "{groups: [{}, {state: true}], match_unit: 2}"])
def test_a_pair_gets_over_trouble_on_one_side(broken_rules, setup, trouble):
    case = case_of(setup, f"[submit: {{request: A, tokens: 14, max_tokens: 3}}, step, {trouble}]")
    assert broken_rules(case, subject="vllm:NixlConnector") == set()


@pytest.mark.parametrize(
    ("connector", "trouble", "feature"),
    [
        ("ReadsPastTheLease", "stall: {side: decode, seconds: 45}", "stall"),
        ("HidesFailedReads", "disconnect: {seconds: 5}", "disconnect"),
    ],
)
def test_a_pairs_fault_shows_only_with_its_trouble(broken_rules, connector, trouble, feature):
    prompts = "submit: {request: A, tokens: 20}, submit: {request: B, tokens: 24}"
    case = case_of("{max_model_len: 32, spare_blocks: 0}", f"[{prompts}, {trouble}]")
    assert broken_rules(case, connector) & {WRONG_KV, "failure-in-time"}
    assert broken_rules(without(case, [feature]), connector) == set()
    assert broken_rules(case, subject="vllm:NixlConnector") == set()


@pytest.mark.parametrize("mla", ["false", "true"])
def test_one_decode_rank_really_reads_from_two_prefill_ranks(session, tmp_path, mla):
    run = session(subject="vllm:NixlConnector", vllm="0.36.0")
    case = case_of(f"{{ranks: 2, single_decoder: true, mla: {mla}}}", PROMPT)
    assert run.run_case(tmp_path, case, optional=False).verdict == "pass"
    assert run.report.stats.stores  # a failed handshake would only have it computed again


@pytest.mark.parametrize(
    "setup",
    [
        "{groups: [{}, {circular: true}], ranks: 2, single_decoder: true}",
        "{prefill_block_size: 8}",
        "{mla: true, ranks: 2, context_parallel: true, single_decoder: true}",
    ],
)
def test_a_pair_that_nixl_refuses_at_the_handshake_is_not_a_finding(session, tmp_path, setup):
    run = session(subject="vllm:NixlConnector", vllm="0.36.0")
    case = case_of(setup, PROMPT)
    assert run.run_case(tmp_path, case, optional=True).verdict == "skipped"
    assert not run.report.findings


def test_a_hang_is_not_blamed_on_an_attempt_that_a_retry_has_ended(session, tmp_path):
    case = case_of(
        "{groups: [{window: 5}, {attention_chunk: 8}], max_model_len: 32, spare_blocks: 0}",
        """[fail_load, submit: {request: A, tokens: 29}, retry: {request: A, keeps_first: true},
        submit: {request: B, tokens: 1}, step: {times: 4}, retry: {request: B}]""",
    )
    run = session(subject="vllm:MooncakeConnector", vllm="0.36.0", worker="auto")
    run.run_case(tmp_path, case, optional=False)
    [hang] = [finding for finding in run.report.findings if finding.fails]
    assert hang.cause.title == "A request whose load failed blocks a loaded one"


@pytest.mark.slow
def test_a_release_that_asks_for_the_shape_of_a_cache_runs_a_pair(session, tmp_path):
    run = session(subject="vllm:NixlConnector", vllm="0.26.0", worker="auto")
    assert run.run_case(tmp_path, case_of("{}", PROMPT), optional=False).verdict == "pass"
    assert run.report.stats.loads and run.report.stats.real_worker_steps
