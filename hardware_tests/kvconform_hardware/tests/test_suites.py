"""The same cases, machines and fuzzer as on the simulator."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.pytest_plugin.items import conclude, settings_of
from kvconform.results.report import Report
from kvconform.runner.forced_races import NOT_REPRODUCED
from kvconform.runner.session import Session, regression_cases
from kvconform_hardware import subjects
from kvconform_hardware.tests.conftest import OpenSession

pytestmark = pytest.mark.hardware

Note = Callable[[str, Any], None]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = settings_of(metafunc.config)
    if "session" in metafunc.fixturenames:
        metafunc.parametrize("session", subjects.subjects_to_test(settings), indirect=True)
    if "path" in metafunc.fixturenames:
        paths = list(regression_cases(settings))
        metafunc.parametrize("path", paths, ids=[path.name for path in paths])
    if "suite" in metafunc.fixturenames:
        metafunc.parametrize("suite", settings.suite or list(SUITES))


@pytest.fixture(scope="session")
def session_of(open_session: OpenSession) -> Callable[[str], Session]:
    return functools.cache(lambda name: open_session(subject=name))


@pytest.fixture
def session(session_of: Callable[[str], Session], request: pytest.FixtureRequest) -> Session:
    return session_of(request.param)


def _take_report(session: Session, note: Note) -> Report:
    report = session.take_report()
    note("subject", session.subject.name)
    note("vllm", session.subject.vllm_version)
    for key, value in session.subject.engine_details.items():
        note(key, value)
    fields = {"rule", "message", "warning", "setup", "steps"}
    note("findings", [finding.model_dump(include=fields) for finding in report.findings])
    if report.stats.lifted_holds:
        note("lifted_holds", report.stats.lifted_holds)
    return report


def test_there_is_a_subject_beside_the_reference(pytestconfig: pytest.Config) -> None:
    settings = settings_of(pytestconfig)
    if subjects.subjects_to_test(settings) == ["reference"] and not subjects.names_a_subject(
        settings
    ):
        pytest.fail(
            f"INCONCLUSIVE: {subjects.package_for(settings)} is not installed, so only the "
            "reference is tested. Give --kvconform-vllm VERSION, or name a subject, if only "
            "--kvconform=reference.",
            pytrace=False,
        )


def test_case(session: Session, path: Path, note: Note) -> None:
    case, is_bundled = files.load(path), path.is_relative_to(files.BUNDLED)
    result = session.run_case(path, case, optional=is_bundled)
    report, listed = _take_report(session, note), subjects.listed_rules(case, session)
    is_unseen = result.verdict == "pass" or result.reason.startswith(NOT_REPRODUCED)
    if is_unseen and listed and not any(finding.known for finding in report.findings):
        pytest.xfail(f"a known failure of {listed[0]}, not reproduced")
    conclude(report, result.reason if result.verdict == "skipped" else None)


def test_search(session: Session, open_session: OpenSession, suite: str, note: Note) -> None:
    if suite not in session.suites:
        pytest.skip(f"{session.subject.name} has no {suite} suite")
    note("examples", session.search(suite)["examples"])
    report, settings = _take_report(session, note), session.settings
    simulator = open_session(subject=settings.subject_name, device=settings.simulator_name)
    listed = subjects.ListedFaults(simulator)
    for finding in report.findings:
        finding.known = finding.fails and listed.include(finding)
    conclude(report)
