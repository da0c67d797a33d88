import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OFFLOADING = ("vllm:OffloadingConnector", "0.36.0")
ORIGINAL_BUGS = {
    "distinct-event-per-store": ("Queue", "SimpleCPUOffloadConnector", "0.36.0", "shared-compute"),
    "slot-ownership": ("Ring", "prefetch", "0.29.0", "ring-wraps"),
    "stores-are-reachable": ("Stores", "OffloadingConnector", "0.29.0", "frontier-taken"),
    "one-release-per-request": ("Lifecycle", "MooncakeStoreConnector", "0.21.0", "abort-mid-load"),
    "no-crash-on-legal-input": ("Lifecycle", "MooncakeStoreConnector", "0.29.0", "save-without"),
}
"""For each one's rule: the machine, the subject, the release, and how its case's name begins."""
_FIGURES = []


def pytest_addoption(parser):
    parser.addoption("--beside", metavar="COMMIT", help="measure that commit too, in turn")


def pytest_generate_tests(metafunc):
    beside = metafunc.config.getoption("beside")
    if beside and metafunc.module.__name__ == "test_speed":
        metafunc.parametrize("commit", [beside, "checkout"])


@pytest.fixture
def commit():
    return "checkout"


@dataclass
class Kvconform:
    """One version, in a working directory of its own."""

    folder: Path
    paths: list[Path]

    def _run(self, *arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, self.paths))}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        options = {"cwd": self.folder, "env": environment, "capture_output": True}
        result = subprocess.run([sys.executable, *map(str, arguments)], check=False, **options)
        assert result.returncode in (0, 1), result.stderr
        return result.stdout

    def call(self, subject, release, function, argument):
        return json.loads(
            self._run(HERE / "call.py", subject, release, function, json.dumps(argument))
        )

    def timed(self, *arguments, program="kvconform"):
        """The seconds that a command takes, on the clock and on the CPU."""

        def clocks():
            return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        before = clocks()
        self._run("-m", program, *arguments)
        return [end - start for start, end in zip(before, clocks(), strict=True)]

    @property
    def report(self):
        return json.loads((self.folder / "kvconform-out" / "report.json").read_text())


@pytest.fixture
def kvconform(commit, tmp_path, tmp_path_factory):
    if commit == "checkout":
        return Kvconform(tmp_path, [HERE])
    installed = tmp_path_factory.getbasetemp() / "beside"
    if not installed.exists():
        archive = tmp_path / "beside.tar.gz"
        export = ["git", "archive", "--prefix=kvconform/", "-o", archive, commit]
        subprocess.run(export, cwd=HERE.parent, check=True)
        install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", installed]
        subprocess.run([sys.executable, "-m", "pip", *install, archive], check=True)
    return Kvconform(tmp_path, [installed, HERE])


@pytest.fixture
def measure(benchmark, request):
    """Runs a function once, and records the figures that it returns."""

    def run(function, *arguments):
        figures = benchmark.pedantic(function, arguments, rounds=1)
        benchmark.extra_info.update(figures)
        _FIGURES.append((request.node.name, figures))

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for name, figures in sorted(_FIGURES):
        terminalreporter.line(name)
        for label, value in figures.items():
            terminalreporter.line(f"  {label}: {round(value, 2)}")
