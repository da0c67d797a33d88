"""The same cases, machines and walker as on the simulator."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from kvconform.actions import SUITES
from kvconform.cases import files
from kvconform.pytest_items import conclude, settings_of
from kvconform.report.model import Report
from kvconform.session import Session, regression_cases
from kvconform.settings import Settings
from kvconform_hardware.tests.conftest import OpenSession

pytestmark = pytest.mark.hardware

_BUNDLED_SUBJECTS = {
    "cuda": ("vllm:prefetch", "vllm:OffloadingConnector", "vllm:SimpleCPUOffloadConnector"),
    "npu": ("ascend:prefetch", "ascend:simple"),
}


def _subjects(settings: Settings) -> list[str]:
    if settings.family != "reference":
        return ["reference", settings.subject_name]
    kind, package = ("npu", "vllm_ascend") if "npu" in settings.device_name else ("cuda", "vllm")
    at_hand = settings.vllm or importlib.util.find_spec(package)
    return ["reference", *(_BUNDLED_SUBJECTS[kind] if at_hand else ())]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = settings_of(metafunc.config)
    metafunc.parametrize("session", _subjects(settings), indirect=True, scope="module")
    if "path" in metafunc.fixturenames:
        paths = list(regression_cases(settings))
        metafunc.parametrize("path", paths, ids=[path.name for path in paths])
    else:
        metafunc.parametrize("suite", settings.suite or list(SUITES))


@pytest.fixture(scope="module")
def session(open_session: OpenSession, request: pytest.FixtureRequest) -> Session:
    return open_session(subject=request.param)


def _take_report(session: Session, note: Callable[[str, Any], None]) -> Report:
    report = session.take_report()
    note("subject", session.subject.name)
    note("vllm", session.subject.vllm_version)
    note(
        "findings", [finding.model_dump(include={"rule", "message"}) for finding in report.findings]
    )
    return report


def test_case(session: Session, path: Path, note: Callable[[str, Any], None]) -> None:
    result = session.run_case(path, files.load(path), optional=path.is_relative_to(files.BUNDLED))
    conclude(_take_report(session, note), result.reason if result.verdict == "skipped" else None)


def test_search(session: Session, suite: str, note: Callable[[str, Any], None]) -> None:
    if suite not in session.suites:
        pytest.skip(f"{session.subject.name} has no {suite} suite")
    note("examples", session.search(suite)["examples"])
    conclude(_take_report(session, note))
