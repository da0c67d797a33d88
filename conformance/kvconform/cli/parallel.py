"""`kvconform run -n N`: the pytest items on pytest-xdist's workers, shown as a plain run is."""

import contextlib
import io
import os
import tempfile
from collections.abc import Mapping
from typing import Any
from unittest import mock

import pytest

from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.flags import FLAGS
from kvconform.pytest_plugin.items import FOLLOWED, Update
from kvconform.report.progress import Console
from kvconform.results.report import Report, unexcused
from kvconform.runner.session import STOPPED_EARLY

_NO_OTHER_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "",
    "PYTEST_PLUGINS": "",
}


def _as_pytest_options(arguments: Mapping[str, Any]) -> list[str]:
    options = [f"--kvconform={arguments['subject'] or ''}"]
    for flag in FLAGS:
        given = arguments[flag.replace("-", "_")]
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            options.append(f"--kvconform-{flag}" + ("" if value is True else f"={value}"))
    return options


class _Follower:
    """A pytest plugin that keeps each item's latest report, and shows what is new in it."""

    def __init__(self, console: Console) -> None:
        self.parts: dict[str, Report] = {}
        self.shown = Report()
        self.usage_error = ""
        self._console = console

    def merged(self) -> Report:
        """Joins the items' reports. Of two equal findings, it keeps the one that was shown."""
        report = Report()
        for part in (self.shown, *self.parts.values()):
            report.absorb(part)
        return report

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[FOLLOWED] = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (update := Update.on(report)):
            if report.failed:  # its worker has died
                self.parts[report.nodeid] = Report(not_checked=unexcused(report.longreprtext))
            return
        self.usage_error = self.usage_error or update.usage_error
        if update.report.subject and not self.shown.subject:
            self.shown.subject = update.report.subject
            self._console.introduce(update.report.title, update.report.seed, update.report.loaded)
        self.parts[report.nodeid] = update.report
        for finding in update.report.findings:
            if not any(other.makes_needless(finding) for other in self.shown.findings):
                self.shown.findings.append(finding)
                self._console.show_finding(finding)
        self._console.show_progress(self.merged(), update.left)


def run(arguments: Mapping[str, Any], settings: Settings, workers: int, console: Console) -> Report:
    follower, output = _Follower(console), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as no_tests,
        mock.patch.dict(os.environ, _NO_OTHER_PLUGINS),
        contextlib.redirect_stdout(output),
    ):
        alone = ["-c", os.devnull, "--rootdir", no_tests, "--noconftest", "-p", "no:cacheprovider"]
        plugins = ["-p", "xdist.plugin", "-p", "kvconform.pytest_plugin", "-s", "-n", str(workers)]
        status = pytest.main(
            [no_tests, *alone, *plugins, *_as_pytest_options(arguments)], [follower]
        )
    if follower.usage_error:
        raise UsageError(follower.usage_error)
    report = follower.merged()
    if status == pytest.ExitCode.INTERRUPTED:
        report.mark_inconclusive("the run was interrupted")
    elif status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        report.mark_inconclusive(f"pytest-xdist failed:\n{output.getvalue()[-2000:]}")
    if settings.exitfirst and report.verdict == "fail":
        report.mark_inconclusive(STOPPED_EARLY)
    report.require_some_work()
    needed = {
        name for finding in (*report.findings, *follower.shown.findings) for name in finding.files
    }
    found = {name for part in follower.parts.values() for f in part.findings for name in f.files}
    for name in found - needed:
        (settings.out / name).unlink(missing_ok=True)
    return report
