"""Writes what a hardware run was, and each of its results, to one JSON file."""

import datetime
import json
import os
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import pytest

from kvconform.pytest_plugin.items import settings_of

FILE_NAME = "hardware-evidence.json"
COMMIT = "KVCONFORM_COMMIT"
"""Set by a bundle, which has left its repository behind."""


def commit_of(directory: os.PathLike[str]) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    return result.stdout.strip() or None


def _outcome(report: pytest.TestReport) -> str:
    if hasattr(report, "wasxfail"):
        return "known, not reproduced" if "not reproduced" in report.wasxfail else "known failure"
    return report.outcome


class Evidence:
    """Tests contribute through `record_property`, which also crosses from an xdist worker.

    The file is written at the start and after each test, so a run that is cut off leaves its own
    evidence, and never that of the run before.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._settings = settings_of(config)
        self._path = self._settings.out / FILE_NAME
        self._commit = os.environ.get(COMMIT) or commit_of(config.rootpath)
        self._began = datetime.datetime.now()
        self._device: dict[str, str] = {}
        self._results: dict[str, dict[str, Any]] = {}
        self._is_finished = False

    def pytest_sessionstart(self) -> None:
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "hardware" not in report.keywords or (report.passed and report.when != "call"):
            return
        properties: dict[str, Any] = dict(report.user_properties)
        self._device = properties.pop("device", self._device)
        path, _, test = report.nodeid.partition("::")
        name = f"{path.rpartition('/')[2]}::{test}"
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        detail = getattr(report, "wasxfail", detail)
        self._results[name] = {"test": name, "outcome": _outcome(report), "detail": detail}
        self._results[name] |= properties
        self._write()

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._is_finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._write()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.line(f"{self._verdict.upper()}; evidence: {self._path}")

    @property
    def _verdict(self) -> str:
        outcomes = [result["outcome"] for result in self._results.values()]
        failures = [r["detail"] for r in self._results.values() if r["outcome"] == "failed"]
        if not all(detail.startswith("INCONCLUSIVE") for detail in failures):
            return "fail"
        is_conclusive = self._is_finished and not failures and "passed" in outcomes
        return "pass" if is_conclusive else "inconclusive"

    def _write(self) -> None:
        results = list(self._results.values())
        evidence = {
            "format": 1,
            "date": self._began.date().isoformat(),
            "kvconform": version("kvconform"),
            "commit": self._commit,
            "device": {"id": self._settings.device, **self._device},
            "verdict": self._verdict,
            "finished": self._is_finished,
            "seconds": round((datetime.datetime.now() - self._began).total_seconds()),
            "lifted_holds": sum(result.get("lifted_holds", 0) for result in results),
            "results": results,
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(evidence, indent=2) + "\n", encoding="utf-8")
        partial.replace(self._path)
