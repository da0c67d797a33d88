"""vLLM's own worker and model runner, the imitation of them, and Triton kernels."""

import os
import shutil
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform_adapters.vllm import releases

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.35.0")]

OFFLOADING = "vllm:OffloadingConnector"
FOUND = files.BUNDLED / "found_in_vllm"
RUNNER, GLUE = "vllm/v1/worker/gpu/model_runner.py", "vllm/v1/worker/gpu/kv_connector.py"
A_HIT_ON_ALL_BUT_THE_LAST_TOKEN = [{"submit": {"request": "A", "tokens": 9, "max_tokens": 2}}]


@pytest.mark.parametrize("subject", [OFFLOADING, "vllm:NixlConnector", "vllm:reference"])
def test_both_workers_give_one_verdict_on_every_bundled_case(session, subject):
    worker, cases, differences = session(subject=subject, vllm="0.35.0", worker="auto").call(
        "both_workers:differences"
    )
    assert (worker, differences) == ("real", {})
    assert cases > 50


def replayed(session, name, worker="real", **setup):
    config = {"kv_connector": name, "kv_connector_module_path": "runner_connectors"}
    run = session(kv_transfer_config=config, vllm="0.35.0", worker=worker)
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
        ("TakesAPageForContiguous", {"kv_heads": 2}, "no-crash-on-legal-input", "view size"),
        ("CountsOnSavingFirst", {"draft_tokens": 1}, "no-crash-on-legal-input", "NoneType"),
        ("WritesAHooksTensorInAThread", {}, "no-crash-on-legal-input", "inference tensor"),
        ("SavesByTritonWithoutAWait", {}, "store-after-write", "_copy_page"),
    ],
)
def test_a_connector_that_the_runner_would_break_is_caught(
    session, worker, name, setup, rule, said
):
    [finding] = replayed(session, name, worker, **setup).findings
    assert (finding.rule, finding.fails) == (rule, True)
    assert said in finding.message


@pytest.mark.parametrize("name", ["LoadsByLayer", "SavesByTriton"])
def test_their_correct_twins_pass(session, name):
    report = replayed(session, name, full_graphs=True, kv_heads=2, draft_tokens=1)
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.stats.loads and report.stats.real_worker_steps


def test_a_kernel_that_cannot_be_evaluated_is_named(session):
    report = replayed(session, "SavesByAnAtomic")
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert (
        "_copy_page_and_count (NotImplementedError: triton.language.atomic_add"
        in report.inconclusive[0]
    )


@pytest.mark.slow
def test_the_evaluator_does_what_tritons_interpreter_does(session):
    paths = [releases.packages("triton==3.7.1"), *os.environ["PYTHONPATH"].split(os.pathsep)]
    paths = [*releases.import_paths("0.35.0"), *paths]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    run = session(subject=OFFLOADING, vllm="0.35.0", worker="real", env=env)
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
        session(subject=OFFLOADING, vllm="0.35.0", worker="auto"),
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
    notes = replayed(session, "LoadsByLayer", worker="fast").notes
    assert "vLLM's model runner was imitated, with --worker fast" in notes


def edited(folder, *edits):
    release = shutil.copytree(releases.import_paths("0.35.0")[0], folder / "edited")
    for file, old, new in edits:
        text = (release / file).read_text()
        assert old in text
        (release / file).write_text(text.replace(old, new))
    return str(release)


def test_a_fix_in_the_runner_is_seen_and_the_imitation_is_left_out(session, tmp_path):
    hook = "self.kv_connector.handle_preemptions(kv_connector_metadata)"
    early = (
        "self.kv_connector.kv_connector.handle_preemptions(scheduler_output.kv_connector_metadata)"
    )
    first = "self.update_pp_decode_requests()\n            self.finish_requests"
    release = edited(tmp_path, (GLUE, hook, "pass"), (RUNNER, first, f"{early}; {first}"))
    run = session(subject=OFFLOADING, vllm=release, worker="auto", suite="stores", examples=2)
    run.run_all({})
    for path in FOUND.glob("*-under-a-store.yaml"):
        assert run.run_case(path, files.load(path), optional=False).verdict == "pass"
    assert any(note.startswith("only vLLM's own worker searched") for note in run.report.notes)


def test_what_only_the_imitation_shows_is_not_held_against_the_subject(session):
    config = {
        "kv_connector": "DislikesTheImitation",
        "kv_connector_module_path": "runner_connectors",
    }
    run = session(
        kv_transfer_config=config, vllm="0.35.0", worker="auto", examples=12, suite="stores"
    )
    run.run_all({})
    assert (run.report.findings, run.report.violations) == ([], {})
    assert any("where vLLM's own did not" in note for note in run.report.notes)


def test_a_request_of_the_longest_length_runs(session):
    setup = {"groups": [{"block_size": 4096}], "max_model_len": 32768, "token_budget": 8192}
    actions = [
        {"submit": {"request": "A", "tokens": 32000}},
        {"step": {"times": 8}},
        "reset",
        {"submit": {"request": "B", "tokens": 32700, "prefix": "A"}},
    ]
    run = session(subject=OFFLOADING, vllm="0.35.0", worker="real")
    case = Case(format=1, suite="lifecycle", setup=setup, actions=actions)
    assert run.run_case(Path("long.yaml"), case, False).verdict == "pass"
    assert run.report.stats.loads
