"""What docs/findings.md says of the newest release stays true."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform_adapters.vllm.releases import import_paths

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

DOCS = Path(__file__).parents[2] / "docs"
WHOLE_PAGE = (DOCS / "findings.md").read_text()
PAGE = WHOLE_PAGE.partition("## vLLM 0.36.0: waste")[0]
FINDINGS = re.findall(r"^\| \[?`(.+?)`\S* \| `(.+?)` \| `(.+?)` \|", PAGE, re.MULTILINE)
assert len(FINDINGS) == PAGE.count("`vllm:") == 24


@pytest.mark.parametrize(("name", "subject", "change"), FINDINGS, ids=[f[0] for f in FINDINGS])
def test_the_case_fails_and_passes_with_the_stated_change(session, name, subject, change):
    run = session(subject=subject, vllm="0.36.0", worker="real")
    path = next(files.BUNDLED.rglob(f"{name}.yaml"))

    def errors(case):
        assert run.run_case(path, case, optional=True).verdict != "inconclusive"
        report = run.take_report()
        assert report.stats.steps
        return [f.rule for f in report.findings if f.fails or f.suspect == "engine"]

    case = files.load(path)
    assert errors(case) == [f.rule for f in case.known_failures if f.covers(subject, "0.36.0")]
    changed = case.to_data() | {"setup": case.setup | yaml.safe_load(change)}
    assert errors(Case.model_validate(changed)) == []


@pytest.mark.parametrize("link", re.findall(r"\((findings/\S+\.yaml)\)", WHOLE_PAGE))
def test_the_case_at_serving_sizes_fails_on_its_release_and_not_once_fixed(session, link):
    case = files.load(DOCS / link)
    config = case.kv_transfer_config
    run = session(subject=case.subject, kv_transfer_config=config, vllm=case.vllm, worker="real")
    run.run_case(DOCS / link, case, optional=False)
    expected = {"crash"} if "uncounted-slot" in link else {"corruption", "hang"}
    assert {f.consequence for f in run.report.findings} & expected
    assert all(group["block_size"] % 16 == 0 for group in case.setup["groups"])
    if case.vllm != "0.36.0":
        fixed = session(subject=case.subject, vllm="0.36.0", worker="real")
        assert fixed.run_case(DOCS / link, case, optional=True).verdict != "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finding", "says"),
    [
        ("victim", "resumed with a hit"),
        ("nixl-window", "null block"),
        ("deadlock", "0 requests run"),
    ],
)
def test_the_script_shows_it_without_kvconform(finding, says):
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths("0.36.0"))),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    command = [sys.executable, DOCS / "findings" / "scheduler_alone.py", finding]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert says in result.stderr.splitlines()[-1]
