"""The devices `cuda` and `npu`, with stand-ins for the driver. This checks their logic only."""

import ctypes
from pathlib import Path
from unittest import mock

import pytest

import kvconform_hardware
from kvconform.cases import files
from kvconform.config.settings import Settings
from kvconform.runner.forced_races import NOT_REPRODUCED
from kvconform.runner.session import Session
from kvconform_hardware.tests.test_device_semantics import RUN_PROBE

pytestmark = pytest.mark.xdist_group("hardware devices")

SUBJECTS = Path(__file__).parent / "subjects"
RACES = Path(kvconform_hardware.__file__).parent / "races"
HELD_COMPUTE = files.CONTROLS / "store-behind-held-compute.yaml"


@pytest.fixture
def session(supervisor, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUBJECTS))
    monkeypatch.syspath_prepend(SUBJECTS)  # for its entry points

    def open_session(subject="reference", device="cuda-on-sim", **settings):
        settings = Settings(subject=subject, device=device, out=tmp_path, **settings)
        return Session(settings, supervisor)

    return open_session


def replay(session, path):
    session.run_case(path, files.load(path), optional=False)
    return session.take_report()


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_a_missing_device_is_an_error(kvconform, pytester, monkeypatch, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    run = kvconform("run", "--device", device)
    assert (run.status, f"there is no {device} device" in run.stderr) == (2, True)
    assert pytester.runpytest_subprocess("-m", "hardware", "--kvconform-device", device).ret == 2


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        ("leaky-gates-on-sim", "this device cannot hold store: work passed its gate"),
        ("old-npu-on-sim", "gates need a CANN that has aclrtValueWait"),
        ("no-gates-on-sim", "the control reuse-behind-held-store did not fail on this device"),
    ],
)
def test_an_order_that_cannot_be_forced_is_inconclusive(kvconform, device, reason):
    run = kvconform("run", "--device", device, "--suite", "queue", "--examples", 4)
    assert (run.status, run.report["findings"]) == (3, [])
    assert reason in run.stdout


def test_no_event_is_referred_to_weakly(session):
    """torch 2.10 to 2.12 would segfault in the next collection."""
    assert session().call("waiting_queues:weak_references_to_an_event") == [0]


def test_making_the_context_is_not_taken_for_a_hang(session):
    run = session(device="slow-context-on-sim", watchdog=3)
    assert replay(run, HELD_COMPUTE).verdict == "pass"


def test_what_gates_need_overrides_the_environment(session):
    exported = {"CUDA_MODULE_LOADING": "LAZY", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    seen = session(env=exported).call("waiting_queues:environment")
    assert [seen[name] for name in exported] == ["EAGER", "32"]


def test_the_simulator_starts_beside_a_gpu_and_torch_npu(session, tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        "import torch\n"
        "def autoload():\n"
        "    torch.utils.rename_privateuse1_backend('npu')\n"
        "    torch._register_device_module('npu', torch.cpu)\n"
    )
    (metadata := tmp_path / "torch_npu-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: torch_npu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nnpu = torch_npu:autoload\n")
    env = {"PYTHONPATH": f"{tmp_path}:{SUBJECTS}", "CUDA_VISIBLE_DEVICES": "0"}
    run = session(device="sim-npu", env=env)
    assert replay(run, HELD_COMPUTE).verdict == "pass"
    assert run.call("waiting_queues:environment")["CUDA_VISIBLE_DEVICES"] == ""


def test_rocm_needs_no_development_package():
    from kvconform_adapters.devices import gates

    def load(name):
        if name != "libamdhip64.so.6":
            raise OSError(name)
        return runtime

    runtime, word = mock.Mock(**{"hipStreamWaitValue32.return_value": 0}), ctypes.c_uint32(7)
    with mock.patch("ctypes.CDLL", load), mock.patch("torch.version.hip", "6.4"):
        open_gate = gates.close_cuda_gate(mock.Mock(cuda_stream=5), ctypes.addressof(word))
    assert (runtime.hipStreamWaitValue32.call_count, word.value) == (1, 0)
    open_gate()
    assert word.value == 1


@pytest.mark.parametrize(
    ("subject", "seconds", "verdict", "lifted"),
    [
        ("slow_and_faulty", 0.25, "fail", 0),
        ("slow_and_faulty", 3, "inconclusive", 1),
        ("slow_and_correct", 3, "inconclusive", 1),
    ],
)
def test_a_slow_call_lifts_no_hold_in_silence(session, subject, seconds, verdict, lifted):
    run = session(f"waiting_queues:{subject}", env={"SUBMIT_SECONDS": str(seconds)})
    report = replay(run, HELD_COMPUTE)
    assert (report.verdict, min(report.stats.lifted_holds, 1)) == (verdict, lifted)
    assert ("hold compute was lifted early" in " ".join(report.inconclusive)) == bool(lifted)
    if (subject, lifted) == ("slow_and_faulty", 1):
        assert NOT_REPRODUCED in " ".join(report.inconclusive)


@pytest.mark.parametrize("device", ["cuda-on-sim", "cuda-on-threads"])
@pytest.mark.parametrize("subject", ["polls", "waits_through_a_thread", "waits_generically"])
def test_a_hold_gives_way_to_any_wait_that_is_seen(session, subject, device):
    report = replay(session(f"waiting_queues:{subject}", device), HELD_COMPUTE)
    assert (report.verdict, report.stats.lifted_holds) == ("pass", 0)


@pytest.mark.parametrize(("launches", "is_held"), [(100, True), (500, False)])
def test_a_gate_opens_before_its_queue_is_full(session, launches, is_held):
    assert session().call("waiting_queues:launch_behind_a_gate", launches) == [is_held]


@pytest.mark.parametrize("source", ["pageable", "strided_pinned"])
def test_the_probes_of_staging_can_fail(session, source):
    probe = f"copies:a_{source}_source_is_read_before_the_call_returns"
    assert not session(device="unstaged-on-sim").call(RUN_PROBE, probe)["holds"]


def test_bytes_left_by_an_earlier_example_hide_no_race(session):
    run = session("reference:publishes-early", "recycling-on-sim")
    assert [replay(run, RACES / "publishes-early.yaml").verdict for _ in range(3)] == ["fail"] * 3


@pytest.mark.parametrize("variant", ["load-without-wait", "no-flush", "publishes-early"])
def test_a_race_is_forced_in_a_way_that_only_its_variant_fails(session, tmp_path, variant):
    path = RACES / f"{variant}.yaml"
    assert "hold" not in path.read_text()
    [finding] = replay(session(f"reference:{variant}", "cuda-on-threads"), path).findings
    assert finding.consequence == "corruption"
    assert replay(session(device="cuda-on-threads"), tmp_path / finding.case).verdict == "pass"


def test_real_threads_bring_no_false_alarm_and_hide_no_control(session):
    run = session(device="cuda-on-threads", examples=16)
    run.search(*run.suites)
    assert (run.report.findings, run.report.inconclusive) == ([], [])
    assert min(run.report.stats.loads, run.report.stats.stores) > 0


def test_a_connector_whose_copies_are_never_traced_is_inconclusive(session):
    run = session("planted:copies_unseen", examples=6, search="walker")
    run.search("stores")
    assert (run.report.verdict, run.report.stats.loads > 0) == ("inconclusive", True)
    assert "was traced on this device" in run.report.inconclusive[0]


def test_the_gate_for_a_queue_runs_on_the_simulator_too(session):
    result = session(device="sim").call(
        "kvconform_hardware.copy_queue:shut_down_with_stores_queued"
    )
    assert (result["problems"], result["jobs_not_whole_on_host"]) == ([], [])


def test_a_hang_in_a_round_trip_is_not_blamed_on_the_case_before_it(session):
    run = session(subject="misbehaving:has_a_control_that_blocks", watchdog=2, examples=1)
    path = files.CONTROLS / "read-behind-held-load.yaml"
    assert run.run_case(path, files.load(path), optional=False).verdict == "pass"
    run.search("lifecycle")
    assert (run.report.verdict, run.report.findings) == ("inconclusive", [])
    assert "the watchdog stopped" in run.report.inconclusive[0]
