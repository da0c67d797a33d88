"""Follows docs/tutorial.md in an empty folder, with a wheel that was built from the sdist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.vllm


@pytest.fixture
def installed(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--out-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    options = ["--python", sys.executable, "--no-deps", "--target", folder / "site"]
    subprocess.run([*uv, "pip", "install", *options, wheel], check=True)
    return folder / "site"


def test_the_tutorial(installed, tmp_path):
    path = [installed / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {"PYTHONPATH": str(installed), "PATH": ":".join(map(str, path))}
    connector, outputs = tmp_path / "folder_connector.py", []
    tutorial = (ROOT / "docs" / "tutorial.md").read_text()
    for language, text in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.DOTALL):
        if language == "python":
            connector.write_text(text)
        elif language == "diff":
            old, new = (line[1:] + "\n" for line in text.splitlines())
            assert old in connector.read_text()
            connector.write_text(connector.read_text().replace(old, new))
        else:
            result = subprocess.run(
                ["bash", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert result.returncode == ("# fails" in text), result.stdout + result.stderr
            outputs.append(result.stdout)

    doctor, planted, _, fixed = outputs
    assert "loaded folder_connector.FolderConnector" in doctor
    assert "stored, hit and loaded" in doctor
    assert "FAIL loaded-kv-correct (corruption)" in planted
    assert "suspect: the connector" in planted
    report = (tmp_path / "kvconform-out" / "report.json").read_text()
    assert "PASS: The run found no" in fixed
    assert "kvconform_cases/loaded-kv-correct-" in report
    assert str(installed / "kvconform" / "cases") in report
