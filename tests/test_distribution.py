"""kvconform as a user installs it, away from the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_from_the_sdist(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    [sdist] = folder.glob("*.tar.gz")
    run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", sdist, cwd=folder
    )
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    "source", [wheel_from_the_sdist, pytest.param(git_url, marks=pytest.mark.slow)]
)
def test_an_installed_copy_runs(source, tmp_path):
    environment, work = tmp_path / "environment", tmp_path / "work"
    work.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=work)
    # It borrows the dependencies. The checkout stays out of sight: only a .pth file there names it.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, kvconform = environment / "bin" / "python", environment / "bin" / "kvconform"
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, source(tmp_path), cwd=work)

    assert str(packages) in run(python, "-c", "import kvconform; print(kvconform)", cwd=work)
    assert "PASS: The run found no failure" in run(
        kvconform, "run", "--suite=queue", "--examples=5", cwd=work
    )
    assert (work / "kvconform-out" / "report.html").exists()
    assert run(kvconform, "demo", cwd=work).count("\nFAIL ") == 5
    ring = ["--kvconform", "--kvconform-suite=ring", "--kvconform-examples=5"]
    assert "6 passed" in run(python, "-m", "pytest", *ring, cwd=work)
    assert (packages / "kvconform_adapters" / "vllm" / "model" / "config.json").exists()
