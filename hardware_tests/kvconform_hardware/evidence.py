"""Writes what a hardware run was, and each of its results, to one JSON file."""

import datetime
import json
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import pytest

from kvconform.pytest_items import settings_of

FILE_NAME = "hardware-evidence.json"


def _commit(config: pytest.Config) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    result = subprocess.run(
        command, cwd=config.rootpath, capture_output=True, text=True, check=False
    )
    return result.stdout.strip() or None


class Evidence:
    """Tests contribute through `record_property`, which also crosses from an xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = settings_of(config)
        self._device: dict[str, str] = {}
        self._results: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "hardware" not in report.keywords or (report.passed and report.when != "call"):
            return
        properties: dict[str, Any] = dict(report.user_properties)
        self._device = properties.pop("device", self._device)
        name = report.nodeid.rpartition("kvconform_hardware/tests/")[2]
        outcome = "known failure" if hasattr(report, "wasxfail") else report.outcome
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._results[name] = {"test": name, "outcome": outcome, "detail": detail, **properties}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._device:
            return
        evidence = {
            "format": 1,
            "date": datetime.date.today().isoformat(),
            "kvconform": version("kvconform"),
            "commit": _commit(self._config),
            "device": {"id": self._settings.device, **self._device},
            "results": list(self._results.values()),
        }
        path = self._settings.out / FILE_NAME
        path.write_text(json.dumps(evidence, indent=2) + "\n", encoding="utf-8")
        terminalreporter.line(f"evidence: {path}")
