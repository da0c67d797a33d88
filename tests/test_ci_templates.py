import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

TEMPLATES = Path(__file__).parents[1] / "ci" / "templates"
GITHUB = TEMPLATES / "github-actions.yml"


def kvconform_commands():
    github = yaml.safe_load(GITHUB.read_text())["jobs"]["kvconform"]["steps"]
    buildkite = yaml.safe_load((TEMPLATES / "buildkite.yml").read_text())["steps"]
    lines = [step.get("run", "") for step in github] + [step["command"][-1] for step in buildkite]
    return [shlex.split(line)[1:] for line in lines if "kvconform run " in line]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflow():
    result = subprocess.run(["actionlint", GITHUB], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_the_commands_run_beside_tests_that_cannot_be_imported(kvconform, user_folder):
    commands = [
        ["7" if "$" in word or word == "kvconform-corpus" else word for word in words]
        for words in kvconform_commands()
    ]
    pull_request, nightly = commands[:2]
    assert commands[2:] == [pull_request, nightly]
    for name in ("test_mine.py", "conftest.py"):
        (user_folder / name).write_text("import not_installed")
    assert kvconform(*nightly, "--suite=ring", "--seconds=1").status == 0
    (user_folder / "kvconform-base").mkdir()
    for folder in (user_folder, user_folder / "kvconform-base"):
        (folder / "mine.py").write_text("from misbehaving import shouts")
    run = kvconform(*pull_request, "mine:shouts", "--examples=10")
    assert (run.status, run.report["findings"][0]["preexisting"]) == (0, True)


def test_the_gates_need_nothing_that_a_fork_or_a_new_pull_request_lacks():
    assert not re.search(r"\b(vars|secrets)\.|base\.sha", GITHUB.read_text())
    gate = yaml.safe_load((TEMPLATES / "buildkite.yml").read_text())["steps"][0]
    assert "pull_request" not in gate["if"]


def test_junit_names_are_the_same_on_any_machine(kvconform, user_folder):
    (user_folder / "kvconform.toml").write_text("format = 1")
    (user_folder / "kvconform_cases").mkdir()
    mine = user_folder / "kvconform_cases" / "mine.yaml"
    mine.write_text("{format: 1, suite: ring, actions: [forward]}")
    run = kvconform("run", "--suite=ring", "--seconds=0")
    tests = ElementTree.parse(run.out / "junit.xml").findall("*/testcase")
    names = [test.get("name") for test in tests if test.get("classname") == "kvconform.cases"]
    assert "bundled/founding/ring-wraps-into-another-slot.yaml" in names
    assert names[-1] == "kvconform_cases/mine.yaml"
    assert all(test.get("time") for test in tests)
