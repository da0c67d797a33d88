"""With default settings, vLLM's connectors and others get no false pass and lose no data."""

from pathlib import Path

import pytest
import yaml

from kvconform.cases.format import Case
from kvconform.core.errors import UsageError
from kvconform.rules.examples import examples
from kvconform.runner.doctor import examine

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

SLEEP_THEN_HIT = "[submit: {request: A, tokens: 17}, step: {times: 9}, sleep, step, resume]"


def case_of(actions, **setup):
    return Case(format=1, suite="lifecycle", setup=setup, actions=yaml.safe_load(actions))


@pytest.fixture
def of(session):
    def open_session(name, module=None, extra=None, **settings):
        config = {"kv_connector": name, "kv_connector_extra_config": extra or {}}
        config |= {"kv_connector_module_path": module} if module else {}
        return session(kv_transfer_config=config, vllm="0.36.0", **settings)

    return open_session


def test_wrong_kv_in_a_probe_is_a_finding(of):
    run = of("LoadsOnlyWhatItStored", "runner_connectors", seconds=0)
    run.run_all({})
    [finding] = run.report.findings
    assert (finding.rule, finding.fails, finding.features) == (
        "loaded-kv-correct",
        True,
        ["engines"],
    )


def test_both_children_of_a_multi_connector_reach_their_peers(of):
    children = [{"kv_connector": name} for name in ("NixlConnector", "MooncakeStoreConnector")]
    run = of("MultiConnector", extra={"connectors": children})
    assert examine(run, print) == 0
    assert (run.report.rules["loads-succeed"], run.report.logged_errors) == ("held", [])


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_memory_must_be_registered_again_after_a_sleep(of, policy):
    case = case_of(SLEEP_THEN_HIT, on_load_failure=policy)
    for name, module, rules in (
        ("RegistersOnlyOnce", "feature_connectors", ["loads-succeed"]),
        ("MooncakeStoreConnector", None, []),
    ):
        run = of(name, module)
        result = run.run_case(Path("a.yaml"), case, optional=False)
        assert result.verdict != "inconclusive"
        assert [finding.rule for finding in run.report.findings if finding.fails] == rules


def test_a_connector_that_says_that_it_cannot_sleep_is_not_put_to_sleep(of):
    run = of("SaysThatItCannotSleep", "feature_connectors")
    result = run.run_case(Path("a.yaml"), case_of(SLEEP_THEN_HIT), optional=True)
    assert (result.verdict, "sleep mode" in result.reason) == ("skipped", True)


@pytest.mark.parametrize("fault", ["fail_store", "evict"])
def test_mori_can_fail_a_put_and_evict(of, fault):
    actions = f"[submit: {{request: A, tokens: 17}}, step: {{times: 9}}, {fault}, reset,"
    case = case_of(actions + "submit: {request: B, tokens: 33, prefix: A}, step: {times: 9}]")
    assert of("UMBPStoreConnector").run_case(Path("a.yaml"), case, False).verdict == "pass"


def test_a_file_that_vllms_connector_would_overwrite_is_spared(of, tmp_path):
    files = [tmp_path / name for name in ("kv.bin", "kv.bin.rank_0")]
    for file in files:
        file.write_text("in service")
    disk = {
        "kv_offload_backend": "disk",
        "disk_path": str(files[0]),
        "disk_capacity_bytes": 1 << 22,
    }
    run = of("SimpleCPUOffloadConnector", extra=disk)
    assert run.run_case(Path("a.yaml"), case_of("[submit: {request: A, tokens: 17}]"), False)
    assert run.report.stats.loads and [file.read_text() for file in files] == ["in service"] * 2
    assert any("disk_path" in reason for reason in run.report.reasons("left out"))


def test_a_model_that_cannot_be_fetched_is_wrong_usage(session):
    offline = {"env": {"HF_HUB_OFFLINE": "1"}, "model": {"config": "no-such/model"}}
    with pytest.raises(UsageError, match="cannot get the config of the model no-such/model"):
        session(subject="vllm:reference", vllm="0.36.0", **offline).run_all({})


def test_the_right_snippets_of_the_rule_reference_run(session):
    snippets = {rule: example.right for rule, example in examples().items()}
    snippets["misspelt"] = "return request.skip_reading_prefix_cache"
    errors = session(subject="vllm:reference", vllm="0.36.0").call("snippets:errors_of", snippets)
    assert list(errors) == ["misspelt"], errors


def test_a_lookup_whose_answer_soon_expires_is_no_hang_behind_a_lease(session, tmp_path):
    nixl = {"kv_connector": "NixlConnector"}
    store = {
        "kv_connector": "MooncakeStoreConnector",
        "kv_connector_extra_config": {"lookup_async": True},
    }
    children = [nixl | {"kv_role": "kv_producer"}, store]
    config = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": children},
    }
    run = session(kv_transfer_config=config | {"decode_engine": nixl}, vllm="0.36.0", worker="auto")
    first, second = ({"submit": {"request": n, "tokens": t}} for n, t in (("A", 41), ("B", 5)))
    actions = ["fail_load", first, {"step": {"times": 4}}, second]
    setup = {"max_model_len": 48, "spare_blocks": 0}
    case = Case(format=1, suite="lifecycle", setup=setup, actions=actions)
    assert run.run_case(tmp_path, case, optional=False).verdict == "pass"
