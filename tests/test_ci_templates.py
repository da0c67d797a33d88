import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

TEMPLATES = Path(__file__).parents[1] / "ci" / "templates"
GITHUB = TEMPLATES / "github-actions.yml"


def pytest_commands():
    github = yaml.safe_load(GITHUB.read_text())["jobs"]["kvconform"]["steps"]
    buildkite = yaml.safe_load((TEMPLATES / "buildkite.yml").read_text())["steps"]
    lines = [step.get("run", "") for step in github] + [step["command"][-1] for step in buildkite]
    return [shlex.split(line)[1:] for line in lines if "pytest " in line]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflow():
    result = subprocess.run(["actionlint", GITHUB], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_the_commands_run_and_leave_junit(pytester):
    commands = [
        ["7" if "$" in word or word == "kvconform-corpus" else word for word in words]
        for words in pytest_commands()
    ]
    pull_request, nightly = commands[:2]
    assert commands[2:] == [pull_request, nightly]
    assert pytester.runpytest_subprocess(*nightly, "--collect-only").ret == 0
    assert pytester.runpytest_subprocess(*pull_request, "--kvconform-suite=ring").ret == 0
    assert "slot-ownership" in (pytester.path / "kvconform-out" / "junit.xml").read_text()
