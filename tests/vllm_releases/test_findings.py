"""What docs/findings.md says of the newest release stays true."""

import re
from pathlib import Path

import pytest
import yaml

from kvconform.cases import files
from kvconform.cases.format import Case

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.35.0")]

PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
FINDINGS = re.findall(r"### `(.+)`\n\nSubject: `(.+)`\. Passes with: `(.+)`", PAGE)
assert len(FINDINGS) == PAGE.count("### ")


@pytest.mark.parametrize(("name", "subject", "change"), FINDINGS, ids=[f[0] for f in FINDINGS])
def test_the_case_fails_and_passes_with_the_stated_change(session, name, subject, change):
    run, path = session(subject=subject, vllm="0.35.0"), next(files.BUNDLED.rglob(f"{name}.yaml"))

    def errors(case):
        assert run.run_case(path, case, optional=True).verdict != "inconclusive"
        report = run.take_report()
        assert report.stats.steps
        return [f.rule for f in report.findings if f.fails or f.suspect == "engine"]

    case = files.load(path)
    assert errors(case) == [f.rule for f in case.known_failures if f.covers(subject, "0.35.0")]
    changed = case.to_data() | {"setup": case.setup | yaml.safe_load(change)}
    assert errors(Case.model_validate(changed)) == []
