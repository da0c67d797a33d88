"""Each regression case and each search as a pytest item."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.config import settings
from kvconform.core.errors import UsageError
from kvconform.process import orphans
from kvconform.process.supervisor import Supervisor
from kvconform.pytest_plugin import flags_of
from kvconform.report import folder
from kvconform.report.text import describe_finding, last_line, printable, summarise
from kvconform.results.report import Report, by_cause
from kvconform.runner.session import STOPPED_EARLY, Session, regression_cases
from kvconform.verdict import baseline

FOLLOWED = "kvconform_followed"
"""In a worker's input, if the controller also wants updates while an item runs."""
_CONTROLLER = "kvconform_controller"
_SkipReason = str | None


class Update(BaseModel):
    """What an item has found. It rides on pytest's report, from a worker on any machine."""

    report: Report = Report()
    files: dict[str, str] = {}
    left: str = ""
    usage_error: str = ""

    def put_on(self, report: pytest.TestReport) -> None:
        vars(report)["kvconform"] = self.model_dump_json()

    @classmethod
    def on(cls, report: pytest.TestReport) -> "Update | None":
        text = getattr(report, "kvconform", None)
        return cls.model_validate_json(text) if text else None


@contextlib.contextmanager
def _as_pytest_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(printable(f"kvconform: {error}")) from None


def settings_of(config: pytest.Config) -> settings.Settings:
    with _as_pytest_error():
        flags = settings.from_flags(flags_of(config), prefix="--kvconform-")
        return settings.from_file(config.invocation_params.dir).overridden_by(flags)


def conclude(report: Report, skipped: _SkipReason = None) -> None:
    """End the running test as the report says."""
    failures = [finding for finding in report.findings if not finding.warning]
    if not all(finding.known or finding.baselined for finding in failures):
        pytest.fail("\n\n".join(map(describe_finding, by_cause(failures))), pytrace=False)
    if report.inconclusive:
        pytest.fail(printable("INCONCLUSIVE: " + "\n".join(report.inconclusive)), pytrace=False)
    if failures:
        pytest.xfail(f"a known failure of {failures[0].rule}")
    if skipped:
        pytest.skip(printable(skipped))


class _Item(pytest.Item):
    update: Update | None = None

    def __init__(
        self,
        *,
        plugin: "KVConformPlugin",
        suites: Sequence[str],
        work: Callable[[Sequence[str]], _SkipReason],
        **node: Any,
    ) -> None:
        super().__init__(**node)
        self._plugin, self._suites, self._work = plugin, suites, work
        self.extra_keyword_matches.update(suites)

    def runtest(self) -> None:
        try:
            session = self._plugin.session
            if not (suites := [suite for suite in self._suites if suite in session.suites]):
                pytest.skip(f"{session.subject.name} has no {' or '.join(self._suites)} suite")
            if self._plugin.is_followed:
                session.on_progress = self._send_update
            try:
                skipped = self._work(suites)
            finally:
                report = session.take_report()
                attachments = folder.attachments(report, session.settings.out)
                self.update = Update(report=report, files=attachments)
        except UsageError as error:
            self.update = Update(usage_error=str(error))
            pytest.fail(printable(f"kvconform: {error}"), pytrace=False)
        conclude(report, skipped)

    def _send_update(self, report: Report, left: str) -> None:
        carrier = pytest.TestReport(self.nodeid, self.location, {}, "passed", None, "setup")
        Update(report=report, left=left).put_on(carrier)
        self.ihook.pytest_runtest_logreport(report=carrier)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class _Collector(pytest.Collector):
    def __init__(self, *, plugin: "KVConformPlugin", **node: Any) -> None:
        super().__init__(**node)
        self._plugin = plugin

    def collect(self) -> Iterator[pytest.Item]:
        plugin = self._plugin
        item = partial(_Item.from_parent, self, plugin=plugin)
        suites, workers = plugin.settings.suite or list(SUITES), plugin.workers
        for worker in range(1, workers + 1) if workers > 1 else ():
            work = partial(plugin.search, worker=(worker, workers))
            yield item(name=f"search[{worker} of {workers}]", suites=suites, work=work)
        for path, case in plugin.cases.items():
            bundled = path.is_relative_to(files.BUNDLED)
            name = path.relative_to(files.BUNDLED if bundled else plugin.settings.cases).as_posix()
            yield item(
                name=f"{'bundled' if bundled else 'case'}[{name}]",
                suites=[case.suite],
                work=partial(plugin.run_case, path, case, bundled),
            )
        for suite in suites if workers == 1 else ():
            yield item(name=f"search[{suite}]", suites=[suite], work=plugin.search)


class KVConformPlugin:
    """Each process that runs items owns a child. The one that prints also writes the report."""

    def __init__(self, config: pytest.Config) -> None:
        worker_input = getattr(config, "workerinput", {})
        if not (worker_input or config.getoption("collectonly") or config.getoption("help")):
            flag = config.getoption("kvconform_out")
            with _as_pytest_error():
                folder.begin(settings.output_folder(config.invocation_params.dir, flag))
        self.settings = settings_of(config)
        with _as_pytest_error():
            self.cases = regression_cases(self.settings)
            self._known_failures = baseline.read(self.settings)
        self.workers: int = worker_input.get("workercount", 1)
        self.is_followed = FOLLOWED in worker_input
        self._is_worker = bool(worker_input)
        self._supervisor = Supervisor()
        self._report = Report()
        self._files: dict[str, str] = {}
        config.add_cleanup(self._supervisor.close)
        if worker_input.get(_CONTROLLER) == os.getppid():  # its child then clears up after both
            orphans.when_the_parent_dies(partial(os._exit, 1))

    @cached_property
    def session(self) -> Session:
        return Session(self.settings, self._supervisor, known_failures=self._known_failures)

    def run_case(self, path: Path, case: Case, bundled: bool, suites: object) -> _SkipReason:
        result = self.session.run_case(path, case, optional=bundled)
        return result.reason if result.verdict == "skipped" else None

    def search(self, suites: Sequence[str], worker: tuple[int, int] = (1, 1)) -> _SkipReason:
        examples = self.session.search(*suites, worker=worker)["examples"]
        return None if examples else "no example was run"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            node = {"name": "kvconform", "nodeid": "kvconform"}
            ours = _Collector.from_parent(collector, plugin=self, **node)
            report.result.insert(0 if self.workers > 1 else len(report.result), ours)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_CONTROLLER] = os.getpid()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        """xdist's default deals items out in runs, and so would give one worker every search. This
        one begins by dealing the first items, which are the searches, one to each worker."""
        from xdist.scheduler import LoadGroupScheduling

        return LoadGroupScheduling(config, log) if config.getvalue("dist") == "load" else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, _Item) and item.update and call.when == "call":
            item.update.put_on(report)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and not self._is_worker and (update := Update.on(report)):
            if update.usage_error:  # every other item would wait for the same failure
                pytest.exit(printable(f"kvconform: {update.usage_error}"), returncode=2)
            self._report.absorb(update.report)
            self._files |= update.files
            if self.settings.exitfirst and any(f.fails for f in update.report.findings):
                self._report.mark_inconclusive(STOPPED_EARLY)
                pytest.exit(STOPPED_EARLY, returncode=pytest.ExitCode.TESTS_FAILED)

    def pytest_keyboard_interrupt(self) -> None:
        self._report.mark_inconclusive("the run was interrupted")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (session.shouldfail or session.shouldstop) and not self._report.inconclusive:
            self._report.mark_inconclusive("pytest stopped before all had run")
        # Only all the items together can show these.
        is_red = self._report.worse_than_base or self._report.inconclusive
        if is_red and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error:
            self._report.mark_inconclusive(f"a worker was lost: {error}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._report.subject:
            return
        folder.adopt(self._report, self._files, self.settings.out)
        terminalreporter.section("kvconform")
        for loaded in self._report.loaded:
            terminalreporter.line(printable(f"loaded: {loaded}"))
        # pytest has printed each failure in full already.
        verbose = terminalreporter.verbosity > 0
        terminalreporter.line(summarise(self._report, verbose, in_full=()))
        page = folder.write(self._report, self.settings.out)
        terminalreporter.line(last_line(self._report, page))
