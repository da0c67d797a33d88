import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.pytest_plugin.items import settings_of
from kvconform.report.text import printable
from kvconform.runner.session import Session
from kvconform.verdict import baseline
from kvconform_hardware.subjects import subjects_to_test

OpenSession = Callable[..., Session]

# Time on an accelerator is often short, so a run that is cut off should have done these.
_MOST_IMPORTANT_FIRST = (
    "test_the_faulty_variant_shows_wrong_bytes",
    "test_probe",
    "test_case",
    "test_a_race_that_the_simulator_finds_shows_wrong_bytes",
    "test_shutdown_drains_is_idempotent_and_refuses_late_jobs",
    "test_the_gate_stops_a_queue_that_drops_its_jobs",
    "test_random_programs_end_as_the_simulator_allows",
    "test_round_trip_bandwidth",
    "test_search",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    ranks = {name: rank for rank, name in enumerate(_MOST_IMPORTANT_FIRST)}
    places = [n for n, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    ours = sorted((items[n] for n in places), key=lambda i: ranks.get(i.name.partition("[")[0], -1))
    for place, item in zip(places, ours, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def open_session(pytestconfig: pytest.Config) -> Iterator[OpenSession]:
    """Makes a session with the run's settings and the given changes."""
    if pytestconfig.getoption("kvconform_device") is None:
        pytest.skip("needs an accelerator: give --kvconform-device cuda or npu")
    settings = settings_of(pytestconfig)

    def open_with(**changes: Any) -> Session:
        changed = settings.overridden_by(Settings(**changes))
        return Session(changed, supervisor, known_failures=baseline.read(changed))

    with contextlib.closing(Supervisor()) as supervisor:
        yield open_with


@pytest.fixture(scope="session")
def device_details(open_session: OpenSession, pytestconfig: pytest.Config) -> dict[str, str]:
    """Loads every subject, so that one which cannot be loaded stops the run at once."""
    try:
        names = subjects_to_test(settings_of(pytestconfig))
        subjects = [open_session(subject=name).subject for name in names]
        return subjects[0].device
    except UsageError as error:
        pytest.exit(printable(f"kvconform: {error}"), returncode=2)


@pytest.fixture(autouse=True)
def _note_device(device_details: dict[str, str], request: pytest.FixtureRequest) -> None:
    request.node.user_properties.append(("device", device_details))


@pytest.fixture
def note(request: pytest.FixtureRequest) -> Callable[[str, Any], None]:
    """Adds a field to this test's entry in the evidence file."""
    return lambda name, value: request.node.user_properties.append((name, value))


@pytest.fixture
def reference(open_session: OpenSession) -> Session:
    return open_session(subject="reference")


@pytest.fixture
def simulator(open_session: OpenSession, reference: Session) -> Session:
    return open_session(subject="reference", device=reference.settings.simulator_name)
