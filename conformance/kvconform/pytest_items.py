"""Each regression case and each suite's search as a pytest item."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from kvconform import baseline, settings
from kvconform.actions import SUITES
from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.report.model import Report
from kvconform.report.text import describe_finding, printable, summarise
from kvconform.session import Session, regression_cases

_SkipReason = str | None


@contextlib.contextmanager
def _as_pytest_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(printable(f"kvconform: {error}")) from None


def settings_of(config: pytest.Config) -> settings.Settings:
    values = {
        key: config.getoption(f"kvconform_{key}", None) for key in settings.Settings.model_fields
    }
    values["subject"] = config.getoption("kvconform") or None
    with _as_pytest_error():
        flags = settings.from_flags(values, prefix="--kvconform-")
        return settings.from_file(config.invocation_params.dir).overridden_by(flags)


def conclude(report: Report, skipped: _SkipReason = None) -> None:
    """End the running test as the report says."""
    failures = [finding for finding in report.findings if not finding.warning]
    if failures and all(finding.known or finding.baselined for finding in failures):
        pytest.xfail(f"a known failure of {failures[0].rule}")
    if failures:
        pytest.fail("\n\n".join(map(describe_finding, failures)), pytrace=False)
    if report.inconclusive:
        pytest.fail(printable("INCONCLUSIVE: " + "\n".join(report.inconclusive)), pytrace=False)
    if skipped:
        pytest.skip(printable(skipped))


class _Item(pytest.Item):
    report: Report | None = None

    def __init__(
        self, *, plugin: "KVConformPlugin", suite: str, work: Callable[[], _SkipReason], **node: Any
    ) -> None:
        super().__init__(**node)
        self._plugin, self._suite, self._work = plugin, suite, work
        self.extra_keyword_matches.add(suite)

    def runtest(self) -> None:
        session = self._plugin.session
        try:
            suites = session.suites
        except UsageError as error:  # every other item would wait for the same failure
            pytest.exit(printable(f"kvconform: {error}"), returncode=2)
        if self._suite not in suites:
            pytest.skip(f"{session.subject.name} has no {self._suite} suite")
        try:
            skipped = self._work()
        finally:
            self.report = report = session.take_report()
        conclude(report, skipped)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, UsageError):
            return printable(f"kvconform: {excinfo.value}")
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class _Collector(pytest.Collector):
    def __init__(self, *, plugin: "KVConformPlugin", **node: Any) -> None:
        super().__init__(**node)
        self._plugin = plugin

    def collect(self) -> Iterator[pytest.Item]:
        plugin = self._plugin
        item = partial(_Item.from_parent, self, plugin=plugin)
        for path, case in plugin.cases.items():
            bundled = path.is_relative_to(files.BUNDLED)
            name = path.relative_to(files.BUNDLED if bundled else plugin.settings.cases).as_posix()
            work = partial(plugin.run_case, path, case, bundled)
            yield item(
                name=f"{'bundled' if bundled else 'case'}[{name}]", suite=case.suite, work=work
            )
        for suite in plugin.settings.suite or SUITES:
            yield item(name=f"search[{suite}]", suite=suite, work=partial(plugin.search, suite))


class KVConformPlugin:
    """Each process that runs items owns a child. The one that prints also writes the report."""

    def __init__(self, config: pytest.Config) -> None:
        self.settings = settings_of(config)
        with _as_pytest_error():
            self.cases = regression_cases(self.settings)
            self._known_failures = baseline.read(self.settings)
        self._supervisor = Supervisor()
        self._report = Report()
        config.add_cleanup(self._supervisor.close)

    @cached_property
    def session(self) -> Session:
        return Session(self.settings, self._supervisor, known_failures=self._known_failures)

    def run_case(self, path: Path, case: Case, bundled: bool) -> _SkipReason:
        result = self.session.run_case(path, case, optional=bundled)
        return result.reason if result.verdict == "skipped" else None

    def search(self, suite: str) -> _SkipReason:
        return None if self.session.search_all([suite])["examples"] else "no example was run"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            node = {"name": "kvconform", "nodeid": "kvconform"}
            report.result.append(_Collector.from_parent(collector, plugin=self, **node))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, _Item) and item.report and call.when == "call":
            # As text on the report, it also crosses from an xdist worker to the controller.
            vars(report)["kvconform"] = item.report.model_dump_json()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if part := getattr(report, "kvconform", None):
            self._report.absorb(Report.model_validate_json(part))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._report.subject:
            return
        terminalreporter.section("kvconform")
        for loaded in self._report.loaded:
            terminalreporter.line(printable(f"loaded: {loaded}"))
        for finding in self._report.findings:
            if finding.warning:
                terminalreporter.line(describe_finding(finding))
        terminalreporter.line(summarise(self._report))
        terminalreporter.line(f"report: {printable(str(self._report.write(self.settings.out)))}")
