"""A long search over the tests' correct connectors, which must find nothing against them."""

import json
import runpy

import pytest
import tomlkit

from conftest import HERE

SUBJECTS = HERE.parent / "tests" / "subjects"
VERDICTS = runpy.run_path(str(SUBJECTS / "everyday_verdicts.py"))
EXAMPLES = -(-20_000 // len(VERDICTS["STYLES"]))


@pytest.mark.parametrize("name", VERDICTS["STYLES"])
def test_findings_against_a_correct_connector(measure, kvconform, name):
    kvconform.paths.append(SUBJECTS)
    (kvconform.folder / "kvconform.toml").write_text(tomlkit.dumps(VERDICTS["settings_of"](name)))

    def figures():
        kvconform.timed("run", f"--examples={EXAMPLES}", "--search=walker", "--seed=1")
        findings = kvconform.report["findings"]
        findings = [f for f in findings if f["rule"] not in VERDICTS["TRUE_WARNINGS"]]
        against_it = [finding for finding in findings if finding["suspect"] != "engine"]
        assert not against_it, json.dumps(against_it, indent=1)
        return {"examples": kvconform.report["stats"]["examples"], "of the engine": len(findings)}

    measure(figures)
