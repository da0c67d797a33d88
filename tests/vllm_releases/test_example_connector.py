"""The manual's asynchronous connector passes, and needs each wait that its guide says it needs."""

import re
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm
DOCS = Path(__file__).parents[2] / "docs"
WAITS = {
    "store-after-write": "{}, actions: [submit: {request: A, tokens: 9}]",
    "source-kept-until-read": """{max_model_len: 32, spare_blocks: 0}, actions: [
        hold: {role: store}, submit: {request: A, tokens: 29}, step: {times: 3},
        submit: {request: B, tokens: 29}, step: {times: 3}]""",
    "load-after-prior-access": """{max_model_len: 32, spare_blocks: 0}, actions: [
        submit: {request: A, tokens: 29}, step: {times: 4}, hold: {role: store},
        submit: {request: B, tokens: 29}, step: {times: 3},
        submit: {request: C, tokens: 29, prefix: A}, step: {times: 3}]""",
}


@pytest.fixture(autouse=True)
def example(user_folder):
    shutil.copytree(DOCS / "examples", user_folder, dirs_exist_ok=True)
    return user_folder / "async_connector.py"


def test_it_passes_the_bundled_cases_and_a_search(kvconform):
    run = kvconform("run", "--examples=20")
    assert run.status == 0, run.stdout
    against_it = {f["rule"] for f in run.report["findings"] if f["suspect"] == "connector"}
    assert against_it <= {"survives-io-errors", "computed-is-stored"}  # as its guide says
    assert {run.report["rules"][rule] for rule in (*WAITS, "recv-after-data")} == {"held"}


@pytest.mark.parametrize("rule", WAITS)
def test_it_fails_without_a_wait(kvconform, example, user_folder, rule):
    source, waits = re.subn(rf"\S+wait_stream\(.*# {rule}", "pass", example.read_text())
    example.write_text(source)
    (user_folder / "a.yaml").write_text(f"{{format: 1, suite: lifecycle, setup: {WAITS[rule]}}}")
    run = kvconform("replay", "a.yaml")
    assert (waits, run.status, run.report["findings"][0]["rule"]) == (1, 1, rule)


def test_the_incident_guides_case_runs_as_written(kvconform, user_folder):
    [case] = re.findall(r"```yaml\n(.*?)```", (DOCS / "guides/incident.md").read_text(), re.DOTALL)
    (user_folder / "incident.yaml").write_text(case)
    run = kvconform("replay", "incident.yaml")
    assert (run.status, run.report["reach"]["an abort mid-load"]) == (0, 1)
