"""The hardware devices and tests, run on the simulator's faces. This checks their logic only."""

import json

import pytest


@pytest.mark.parametrize("device", ["cuda-on-sim", "npu-on-sim"])
def test_every_hardware_test_passes_and_leaves_evidence(user_folder, pytester, device):
    result = pytester.runpytest_subprocess(
        "-m", "hardware", f"--kvconform-device={device}", "--kvconform-examples=16"
    )
    assert result.ret == 0
    evidence = json.loads((pytester.path / "kvconform-out" / "hardware-evidence.json").read_text())
    assert (evidence["format"], evidence["device"]["kind"]) == (1, "simulator")
    assert evidence["device"].keys() >= {"id", "name", "driver", "torch"}
    passed = [entry["test"] for entry in evidence["results"] if entry["outcome"] == "passed"]
    assert len(passed) == result.parseoutcomes()["passed"]
    for name in ("wrong_bytes", "test_probe", "random_programs", "drains", "bandwidth", "search"):
        assert any(name in test for test in passed), name


def test_without_a_device_the_tests_are_skipped_with_a_reason(pytester):
    result = pytester.runpytest_subprocess("-m", "hardware", "-rs")
    assert result.parseoutcomes().keys() == {"skipped"}
    result.stdout.fnmatch_lines(["*give --kvconform-device cuda or npu"])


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
        ("no-gates-on-sim", "the control reuse-behind-held-store did not fail on this device"),
    ],
)
def test_an_order_that_cannot_be_forced_is_inconclusive(kvconform, device, reason):
    run = kvconform("run", "--device", device, "--suite", "queue", "--examples", 4)
    assert (run.status, run.report["findings"]) == (3, [])
    assert reason in run.stdout
