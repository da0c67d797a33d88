import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from kvconform.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.pytest_items import settings_of
from kvconform.session import Session
from kvconform.settings import Settings

OpenSession = Callable[..., Session]


@pytest.fixture(scope="session")
def open_session(pytestconfig: pytest.Config) -> Iterator[OpenSession]:
    """Makes a session with the run's settings and the given changes."""
    if pytestconfig.getoption("kvconform_device") is None:
        pytest.skip("needs an accelerator: give --kvconform-device cuda or npu")
    settings = settings_of(pytestconfig)
    with contextlib.closing(Supervisor()) as supervisor:
        yield lambda **changes: Session(settings.overridden_by(Settings(**changes)), supervisor)


@pytest.fixture(scope="session")
def device_details(open_session: OpenSession) -> dict[str, str]:
    try:
        return open_session(subject="reference").subject.device
    except UsageError as error:
        pytest.exit(f"kvconform: {error}", returncode=2)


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
    is_npu = "npu" in reference.settings.device_name
    return open_session(subject="reference", device="sim-npu" if is_npu else "sim")
