"""Faults of files and stores reach a connector that declares nothing."""

import pytest
from written_cases import case_of

from kvconform.cases.signature import without

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

STORED = "submit: {request: A, tokens: 17}, step: {times: 6}, reset"
WRONG_KV = "loaded-kv-correct"


def on_disk(connector, **extra):
    config = {"kv_connector": connector, "kv_connector_module_path": "everyday_connectors"}
    extra |= {"folder": "{tmp}"}
    return {"kv_transfer_config": config | {"kv_connector_extra_config": extra}}


@pytest.mark.parametrize("differs", ["model", "dtype"])
def test_engines_with_other_kv_share_none(broken_rules, differs):
    second = "submit: {request: B, tokens: 17, prefix: A, engine: 1}"
    case = case_of(f"{{engines: 2, second_engine: {differs}}}", f"[{STORED}, {second}]")
    claims = {"claims": ["keys-isolate-models"]}
    assert broken_rules(case, **on_disk("KeysWithoutTheModel"), **claims) == {"keys-isolate-models"}
    assert broken_rules(case, **on_disk("OnDisk"), **claims) == set()
    assert broken_rules(case, subject="vllm:FSOffloadingSpec") == set()


@pytest.mark.parametrize("worker", ["auto", "fast"])
def test_engines_with_other_ranks_share_only_whole_heads(broken_rules, worker):
    second = "submit: {request: B, tokens: 17, max_tokens: 4, prefix: A, engine: 1}"
    case = case_of("{engines: 2, ranks: 2, second_engine: parallelism}", f"[{STORED}, {second}]")
    settings = {"claims": ["keys-isolate-models"], "model": {"ranks": 2}, "worker": worker}
    faulty = on_disk("KeysByRank", faulty=True)
    assert broken_rules(case, **faulty, **settings) == {"keys-isolate-models"}
    assert broken_rules(case, **on_disk("KeysByRank"), **settings) == set()


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_kv_whose_store_failed_is_not_offered(broken_rules, policy):
    again = "submit: {request: B, tokens: 17, prefix: A}"
    case = case_of(f"{{ranks: 2, on_load_failure: {policy}}}", f"[fail_store, {STORED}, {again}]")
    claims = {"claims": ["loads-succeed"], "model": {"ranks": 2}}
    assert broken_rules(case, "LooksUpOneRank", **claims) == {"loads-succeed"}
    assert broken_rules(case, subject="vllm:MooncakeStoreConnector", **claims) == set()


def test_a_container_that_grows_with_finished_requests_is_seen(broken_rules):
    case, claims = (
        case_of("{max_model_len: 16, spare_blocks: 0}", "[soak]"),
        {"claims": ["state-is-bounded"]},
    )
    assert broken_rules(case, **on_disk("KeepsFinishedRequests"), **claims) == {"state-is-bounded"}
    assert broken_rules(case, **on_disk("OnDisk"), **claims) == set()


def test_a_raised_io_error_only_warns_and_a_swallowed_one_fails(broken_rules):
    again = "submit: {request: B, tokens: 17, prefix: A}"
    case = case_of("{}", f"[{STORED}, io_error: {{of: file_read}}, {again}, step]")
    assert broken_rules(case, **on_disk("OnDisk")) == set()
    claims = {"claims": ["survives-io-errors"]}
    assert broken_rules(case, **on_disk("OnDisk"), **claims) == {"survives-io-errors"}
    assert broken_rules(case, **on_disk("IgnoresAFailedRead")) & {WRONG_KV, "load-what-was-granted"}
    assert broken_rules(without(case, ["io_error"]), **on_disk("IgnoresAFailedRead")) == set()


@pytest.mark.parametrize(
    ("subject", "setup"),
    [
        ("FSOffloadingSpec", "{}"),
        ("SimpleCPUOffloadConnector", "{disk_backend: true}"),
        ("OffloadingConnector", "{async_init: true}"),
        ("MooncakeStoreConnector", "{engines: 2}"),
    ],
)
def test_a_back_end_loads_what_it_stored(session, tmp_path, subject, setup):
    run = session(subject=f"vllm:{subject}", vllm="0.36.0")
    case = case_of(setup, f"[submit: {{request: first, tokens: 1}}, step: {{times: 4}}, {STORED}]")
    assert run.run_case(tmp_path, case, optional=False).verdict == "pass"
    assert run.report.stats.loads


def test_each_child_of_a_multi_connector_loads_its_own_range(broken_rules):
    def multi(second):
        children = [
            {"kv_connector": name, "kv_connector_module_path": "feature_connectors"}
            for name in ("OffersAtMostTwoBlocks", second)
        ]
        extra = {"connectors": children}
        return {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}

    case = case_of("{range_aware: true}", f"[{STORED}]")
    assert broken_rules(case, kv_transfer_config=multi("ReferenceConnector")) == set()
    faulty = multi("LoadsARangeFromTheStart")
    assert broken_rules(case, kv_transfer_config=faulty) & {WRONG_KV, "load-what-was-granted"}
    assert broken_rules(without(case, ["range_aware"]), kv_transfer_config=faulty) == set()


def test_a_store_that_does_not_wait_for_the_drafter_is_seen(broken_rules):
    case = case_of("{draft_tokens: 1, drafter_kv: true}", f"[{STORED}]")
    assert broken_rules(case, "StoresBeforeTheDrafter") & {
        WRONG_KV,
        "store-after-write",
        "store-only-valid-kv",
    }
    assert broken_rules(case, subject="vllm:reference") == set()


def test_wrong_kv_that_needs_no_second_model_is_not_put_down_to_one(broken_rules):
    other = "submit: {request: B, tokens: 1, prefix: A, engine: 1}"
    case = case_of(
        "{engines: 2, second_engine: dtype}",
        f"[{STORED}, {other}, step, submit: {{request: C, tokens: 17, prefix: A}}]",
    )
    assert broken_rules(case, **on_disk("SwapsItsLayers")) == {WRONG_KV}


def test_a_container_that_is_emptied_in_batches_is_bounded(broken_rules):
    case = case_of(
        "{groups: [{}, {window: 5}], max_model_len: 16, spare_blocks: 64, host_blocks: 2}", "[soak]"
    )
    claims = {"claims": ["state-is-bounded"]}
    assert broken_rules(case, subject="vllm:OffloadingConnector", **claims) == set()


def test_damaged_files_do_not_excuse_a_crash_that_needs_none(broken_rules):
    again = "submit: {request: B, tokens: 17, prefix: A}"
    case = case_of("{}", f"[{STORED}, damage, {again}, step]")
    assert broken_rules(case, **on_disk("OnDisk")) == set()
    assert broken_rules(case, **on_disk("RaisesOnALoad")) == {"no-crash-on-legal-input"}
