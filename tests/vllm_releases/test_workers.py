"""vLLM's own worker and model runner, the imitation of them, and Triton kernels."""

import os
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.runner.doctor import examine
from kvconform_adapters.vllm import releases

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

OFFLOADING = "vllm:OffloadingConnector"
FOUND = files.BUNDLED / "found_in_vllm"
A_HIT_ON_ALL_BUT_THE_LAST_TOKEN = [{"submit": {"request": "A", "tokens": 9, "max_tokens": 2}}]


def replayed(session, name, worker="real", **setup):
    config = {"kv_connector": name, "kv_connector_module_path": "runner_connectors"}
    run = session(kv_transfer_config=config, vllm="0.36.0", worker=worker)
    actions = [
        *A_HIT_ON_ALL_BUT_THE_LAST_TOKEN,
        {"step": {"times": 4}},
        "reset",
        {"submit": {"request": "B", "tokens": 9, "prefix": "A"}},
    ]
    run.run_case(
        Path("case.yaml"), Case(format=1, suite="stores", setup=setup, actions=actions), False
    )
    return run.report


@pytest.mark.parametrize("worker", ["real", "fast"])
@pytest.mark.parametrize(
    ("name", "setup", "rule", "said"),
    [
        ("ForgetsPiecewiseGraphs", {"full_graphs": True}, "loaded-kv-correct", "B read block"),
        ("TakesNoKeywords", {}, "no-crash-on-legal-input", "unexpected keyword"),
        ("LooksUpWithAnOldSignature", {}, "no-crash-on-legal-input", "positional arguments"),
        ("TakesAPageForContiguous", {"kv_heads": 2}, "no-crash-on-legal-input", "view size"),
        ("CountsOnSavingFirst", {"draft_tokens": 1}, "no-crash-on-legal-input", "NoneType"),
        ("WritesAHooksTensorInAThread", {}, "no-crash-on-legal-input", "inference tensor"),
        ("SavesByTritonWithoutAWait", {}, "store-after-write", "_copy_page"),
        ("ReportsASendEarly", {}, "send-only-if-held", "has not finished"),
    ],
)
def test_a_connector_that_the_runner_would_break_is_caught(
    session, worker, name, setup, rule, said
):
    [finding] = replayed(session, name, worker, **setup).findings
    assert (finding.rule, finding.fails) == (rule, True)
    assert said in finding.message


@pytest.mark.parametrize(
    "name", ["LoadsByLayer", "SavesByTriton", "KeepsAnEarlySendFromTheScheduler"]
)
def test_their_correct_twins_pass(session, name):
    report = replayed(session, name, full_graphs=True, kv_heads=2, draft_tokens=1)
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.stats.loads and report.stats.real_worker_steps


def test_a_kernel_that_cannot_be_evaluated_is_named(session):
    report = replayed(session, "SavesByAnAtomic")
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert (
        "_copy_page_and_count (NotImplementedError: triton.language.atomic_max"
        in report.inconclusive[0]
    )


@pytest.mark.slow
def test_the_evaluator_does_what_tritons_interpreter_does(session):
    paths = [releases.packages("triton==3.7.1"), *os.environ["PYTHONPATH"].split(os.pathsep)]
    paths = [*releases.import_paths("0.36.0"), *paths]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    run = session(subject=OFFLOADING, vllm="0.36.0", worker="real", env=env)
    cases = [
        "boundary-state-reused-before-its-save",
        "partial-hit-never-fits",
        "zeroed-under-a-store",
    ]
    kernels = run.call(
        "triton_kernels:compare_with_the_interpreter", [*cases, "window-shorter-than-chunk"]
    )
    assert [name for name, is_alike in kernels if not is_alike] == []
    assert len(kernels) >= 12
    assert run.call("triton_kernels:count_by_an_atomic") == [18]


def test_a_finding_names_the_runners_line_and_is_scaled_up(session, tmp_path):
    run, path = (
        session(subject="vllm:reference", vllm="0.36.0", worker="auto", strict=True),
        FOUND / "state-moved-before-its-load.yaml",
    )
    run.run_case(path, files.load(path), optional=False, reduce=True)
    [finding] = run.report.findings
    lines = {line.role: line for line in finding.lines}
    assert "execute_model" in lines["the state move launched"].functions
    scaled = files.load(tmp_path / finding.scaled_case)
    assert (finding.departures, scaled.setup["groups"][0]["block_size"]) == ({}, 256)
    assert run.run_case(path, scaled, optional=False).verdict == "fail"


def test_where_the_runner_is_imitated_the_report_says_so(session):
    notes = replayed(session, "LoadsByLayer", worker="fast").reasons("left out")
    assert "vLLM's model runner was imitated, with --worker fast" in notes


def test_the_queue_suite_and_a_pipeline_run_on_vllms_own_worker(session):
    run = session(subject=OFFLOADING, vllm="0.36.0", worker="auto")
    setup = {"stages": 2, "ranks": 2, "async_scheduling": True}
    for case in (
        Case(format=1, suite="queue", actions=[{"store": {"job": "A"}}, "flush"]),
        Case(format=1, suite="stores", setup=setup, actions=A_HIT_ON_ALL_BUT_THE_LAST_TOKEN),
    ):
        assert run.run_case(Path("case.yaml"), case, optional=False).verdict == "pass"
        report = run.take_report()
        assert (report.findings, report.not_checked, report.stats.loads) == ([], [], 1)
        assert report.stats.real_worker_steps == report.stats.steps


def test_nixl_with_a_host_buffer_runs_on_vllms_own_platform(session):
    config = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    assert examine(session(kv_transfer_config=config, vllm="0.36.0", worker="auto"), print) == 0


def test_a_tier_that_is_set_up_in_the_background_gives_a_hit(session):
    extra = {"cpu_bytes_to_use": 1 << 30, "async_init": True}
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    assert examine(session(kv_transfer_config=config, vllm="0.36.0"), print) == 0


def test_a_request_of_the_longest_length_runs(session):
    setup = {"groups": [{"block_size": 4096}], "max_model_len": 32768, "token_budget": 8192}
    actions = [
        {"submit": {"request": "A", "tokens": 32000}},
        {"step": {"times": 8}},
        "reset",
        {"submit": {"request": "B", "tokens": 32700, "prefix": "A"}},
    ]
    run = session(subject=OFFLOADING, vllm="0.36.0", worker="real")
    case = Case(format=1, suite="lifecycle", setup=setup, actions=actions)
    assert run.run_case(Path("long.yaml"), case, False).verdict == "pass"
    assert run.report.stats.loads
