"""A vLLM that has changed gives no false finding, and loses nothing in silence."""

import shutil
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.core.missing import misfit
from kvconform.report.text import summarise
from kvconform.runner.doctor import examine
from kvconform_adapters.vllm import releases

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("unseen code")]

OFFLOADING = "vllm:OffloadingConnector"
WORKER, ENGINE = "v1/worker/gpu_worker.py", "v1/engine/core.py"
KV_CODE = ("v1", "distributed/kv_transfer")


class Tree:
    """A copy of the newest release, with its bytecode."""

    def __init__(self, folder):
        release = releases.import_paths(releases.NEWEST_TESTED)[0]
        self.folder = shutil.copytree(release, folder / "tree")
        self.root = self.folder / "vllm"

    def replace(self, old, new, *places):
        paths = [p for place in places or KV_CODE for p in self._files(self.root / place)]
        texts = {path: text for path in paths if old in (text := path.read_text())}
        assert texts, old
        for path, text in texts.items():
            path.write_text(text.replace(old, new))

    @staticmethod
    def _files(place):
        return place.rglob("*.py") if place.is_dir() else [place]

    def move(self, old, new):
        (self.root / f"{old}.py").rename(self.root / f"{new}.py")
        self.replace(f"vllm.{old.replace('/', '.')}", f"vllm.{new.replace('/', '.')}")


@pytest.fixture(scope="module")
def refactored(tmp_path_factory):
    """Harmless changes. kvconform relies on the names in the first group, and on no others."""
    tree = Tree(tmp_path_factory.mktemp("refactored"))
    tree.replace("run_fullgraph", "replay_graph")
    tree.replace("num_accepted_tokens_gpu", "accepted_gpu")
    tree.replace("sync_load_budget_bytes", "sync_bytes")
    tree.replace("jobs_to_flush", "flushed_jobs")

    tree.replace("failed_jobs", "failed_job_ids")
    tree.replace("_connector_finished", "_tell_connector")
    tree.move("v1/kv_offload/cpu/spec", "v1/kv_offload/cpu/cpu_spec")
    tree.move("v1/core/sched/interface", "v1/core/sched/abstract")
    start = "from_config(worker_configs)"
    tree.replace(start, f"{start}; self.collective_rpc('greet')", ENGINE)
    tree.replace("    def check_health(", "    def greet(self): ...\n    def check_health(", WORKER)
    tree.replace(
        ").compute_logits(hidden_states)",
        ").compute_logits(hidden_states, dtype=None)",
        "v1/worker/gpu/model_states",
    )
    return str(tree.folder)


def searched(session, tree, leave_out=(), **settings):
    """Without the features with which this release has bugs of its own."""
    settings["leave_out"] = [*leave_out, "stages", "circular", "streams", "kill"]
    run = session(subject=OFFLOADING, vllm=tree, worker="auto", examples=6, **settings)
    run.run_all(files.load_folder(files.BUNDLED / "founding"))
    return run.report


def test_each_missing_name_loses_its_feature_by_name_and_the_rest_goes_on(session, refactored):
    report = searched(session, refactored)
    lost = {reason.split()[0]: reason for reason in report.inconclusive}
    names = {
        "full_graphs": "run_fullgraph",
        "draft_tokens": "num_accepted_tokens_gpu",
        "sync_load": "sync_load_budget_bytes",
        "queue": "jobs_to_flush",
    }
    assert lost.keys() == names.keys()
    for feature, name in names.items():
        assert all(part in lost[feature] for part in (name, "0.36.0", "[renamed]", "leave_out"))
    assert (report.verdict, [f for f in report.findings if f.fails]) == ("inconclusive", [])
    assert report.rules["failure-in-time"] == report.rules["stores-are-reachable"] == "held"
    assert "Traceback" not in summarise(report)


def test_the_doctor_runs_every_round_trip(session, refactored):
    said = []
    assert examine(session(subject=OFFLOADING, vllm=refactored, worker="auto"), said.append) == 3
    assert sum(line.startswith("PROBLEM") for line in said) == 4


def test_leave_out_accepts_a_loss(session, refactored):
    left_out = ["full_graphs", "draft_tokens", "sync_load", "queue"]
    assert searched(session, refactored, leave_out=left_out).verdict == "pass"


def test_the_settings_can_give_the_new_names(session, tmp_path, refactored):
    renamed = {
        "ModelCudaGraphManager.run_fullgraph": "replay_graph",
        "num_accepted_tokens_gpu": "accepted_gpu",
        "sync_load_budget_bytes": "sync_bytes",
        "jobs_to_flush": "flushed_jobs",
    }
    report = searched(session, refactored, renamed=renamed)
    assert (report.verdict, report.suites) == ("pass", ["lifecycle", "stores", "queue"])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("kv_cache_config.num_blocks", "kv_cache_config.num_blokcs", "num_blokcs"),
        pytest.param(
            "ensure_kv_transfer_initialized(self.",
            "print(self.",
            "never created its connector",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_worker_that_cannot_start_stops_the_run_at_once(kvconform, tmp_path, old, new, said):
    tree = Tree(tmp_path)
    tree.replace(old, new, WORKER)
    run = kvconform("run", OFFLOADING, "--vllm", tree.folder)
    assert (run.status, run.report["findings"], run.report["stats"]["examples"]) == (3, [], 0)
    assert said in run.stdout
    assert "Traceback" not in run.stdout


@pytest.mark.parametrize(
    ("old", "new", "file", "status"),
    [
        ("ensure_kv_transfer_initialized(self.", "print(self.", WORKER, 1),
        pytest.param("self.request_block_hasher", "self.hasher", ENGINE, 3, marks=pytest.mark.slow),
    ],
)
def test_with_a_base_a_broken_round_trip_fails_and_a_renamed_name_does_not(
    kvconform, tmp_path, old, new, file, status
):
    tree = Tree(tmp_path)
    tree.replace(old, new, file)
    run = kvconform("run", OFFLOADING, "--vllm", tree.folder, "--against", "0.36.0")
    assert (run.status, run.report["findings"]) == (status, [])


def test_an_error_in_a_stand_in_is_not_the_subjects(session):
    config = {
        "kv_connector": "AsksTheLayerForMore",
        "kv_connector_module_path": "runner_connectors",
    }
    run = session(kv_transfer_config=config, vllm="0.36.0", worker="auto")
    case = Case(format=1, suite="stores", actions=[{"submit": {"request": "A", "tokens": 9}}])
    assert run.run_case(Path("case.yaml"), case, optional=False).verdict == "inconclusive"
    assert "kv_sharing_target" in run.report.inconclusive[0]


def test_a_call_that_does_not_fit_a_closure_of_the_adapter_is_not_the_subjects():
    wrong_call = "{}.<locals>.inner() missing 1 required positional argument: 'blocks'"
    assert misfit(TypeError(wrong_call.format(releases.import_paths.__name__)))
    assert not misfit(TypeError(wrong_call.format("of_a_connector")))


@pytest.mark.slow
def test_a_row_that_the_runner_does_not_mark_as_speculative_spoils_its_state(session, tmp_path):
    """After a load, the scheduler pads the last prompt token with speculative tokens."""
    tree = Tree(tmp_path)
    tree.replace(
        "prefill_runs_as_decode_np is not",
        "prefill_runs_as_decode_np is ... is not",
        "v1/worker/gpu/model_states",
    )
    first = {"request": "A", "tokens": 9, "max_tokens": 12}
    actions = [{"submit": first}, {"step": {"times": 20}}, "reset"]
    actions += [{"submit": {"request": "C", "tokens": 3, "max_tokens": 30}}, {"step": {"times": 2}}]
    actions += [{"submit": first | {"request": "B", "prefix": "A"}}]
    setup = {"groups": [{}, {"state": True}], "draft_tokens": 2}
    case = Case(format=1, suite="lifecycle", setup=setup, actions=actions)
    for release, verdict in ((releases.NEWEST_TESTED, "pass"), (str(tree.folder), "fail")):
        run = session(subject=OFFLOADING, vllm=release, worker="auto")
        assert run.run_case(tmp_path, case, optional=False).verdict == verdict
    assert run.report.findings[0].rule in ("loaded-kv-correct", "store-only-valid-kv")
