"""The hardware tests themselves, run on the simulator's faces."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "kvconform_hardware"]


def evidence_in(folder):
    return json.loads((folder / "kvconform-out" / "hardware-evidence.json").read_text())


def test_every_hardware_test_passes_and_leaves_evidence(user_folder, pytester):
    options = ["--kvconform-device=cuda-on-sim", "--kvconform-examples=16", "--kvconform=reference"]
    result = pytester.runpytest_subprocess("-m", "hardware", *options)
    assert result.ret == 0
    evidence = evidence_in(pytester.path)
    assert (evidence["format"], evidence["device"]["kind"]) == (1, "simulator")
    assert (evidence["verdict"], evidence["finished"], evidence["lifted_holds"]) == (
        "pass",
        True,
        0,
    )
    assert evidence["device"].keys() >= {"id", "name", "driver", "torch"}
    passed = [entry["test"] for entry in evidence["results"] if entry["outcome"] == "passed"]
    assert len(passed) == result.parseoutcomes()["passed"]
    kinds = ("wrong_bytes", "test_probe", "test_case", "drains", "programs", "bandwidth", "search")
    firsts = [next(n for n, test in enumerate(passed) if kind in test) for kind in kinds]
    assert firsts == sorted(firsts)


@pytest.mark.slow
def test_the_reference_alone_is_inconclusive_unless_asked_for(user_folder):
    for name in ("test_mine.py", "conftest.py"):
        (user_folder / name).write_text("import not_installed")
    result = subprocess.run([*COMMAND, "npu-on-sim", "--kvconform-examples=16"], check=False)
    evidence = evidence_in(user_folder)
    assert (result.returncode, evidence["verdict"]) == (1, "inconclusive")
    [failure] = [entry for entry in evidence["results"] if entry["outcome"] == "failed"]
    assert failure["detail"].startswith("INCONCLUSIVE: vllm_ascend is not installed")


def test_a_run_that_is_killed_leaves_its_own_evidence(user_folder):
    (user_folder / "kvconform-out").mkdir()
    (user_folder / "kvconform-out" / "hardware-evidence.json").write_text('{"results": []}')
    with subprocess.Popen([*COMMAND, "cuda-on-sim", "--kvconform=reference"]) as run:
        while run.poll() is None and len(evidence_in(user_folder)["results"]) < 2:
            time.sleep(0.05)
        run.send_signal(signal.SIGKILL)
    evidence = evidence_in(user_folder)
    assert (evidence["verdict"], evidence["finished"]) == ("inconclusive", False)
    assert evidence["results"][1]["outcome"] == "passed"


def test_the_script_collects_the_hardware_tests_only(tmp_path):
    script = Path(__file__).parents[1] / "ci" / "hardware"
    options = ["--collect-only", "-q", "--kvconform-examples=1", f"--kvconform-out={tmp_path}"]
    environment = os.environ | {"PYTHON": sys.executable}
    output = subprocess.check_output([script, *options], env=environment, text=True)
    assert "test_probe" in output
    assert "deselected" not in output


def test_without_a_device_the_tests_are_skipped_with_a_reason(pytester):
    result = pytester.runpytest_subprocess("-m", "hardware", "-rs")
    assert result.parseoutcomes().keys() == {"skipped"}
    result.stdout.fnmatch_lines(["*give --kvconform-device cuda or npu"])
