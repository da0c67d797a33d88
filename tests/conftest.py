import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from kvconform.process.supervisor import Supervisor

SUBJECTS = Path(__file__).parent / "subjects"


@pytest.fixture(scope="session")
def device():
    """The simulator in this very process. Outside an example its patches change nothing."""
    from kvconform.sim.device import SimDevice

    return SimDevice()


@pytest.fixture(scope="session")
def interpreter(device):
    from kvconform.config.plugins import load_subject
    from kvconform.harness.interpreter import Interpreter

    journal = mock.NonCallableMock(begin=id, action=id, alive=tuple)
    return lambda name="reference": Interpreter(load_subject(name, None), device, journal)


@pytest.fixture(scope="session")
def supervisor():
    with contextlib.closing(Supervisor()) as supervisor:
        yield supervisor


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    """An empty working directory, from which the modules in `subjects/` can be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(SUBJECTS), prepend=os.pathsep)
    return tmp_path


@pytest.fixture
def kvconform(user_folder):
    def run(*arguments):
        command = [sys.executable, "-m", "kvconform", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert "Traceback" not in result.stderr, result.stderr
        return Finished(
            result.returncode, result.stdout, result.stderr, user_folder / "kvconform-out"
        )

    return run


@pytest.fixture
def simulate(device):
    """Runs a block of torch code on the simulator, and keeps the events that it causes."""
    from kvconform import trace

    @contextlib.contextmanager
    def running(schedule=()):
        events = trace.Trace()
        session = device.session(events, schedule)
        session.races, session.crashes, session.lost = [], [], []
        events.listen(trace.Race, session.races.append)
        events.listen(trace.Crashed, session.crashes.append)
        events.listen(trace.Inconclusive, session.lost.append)
        try:
            with session.running():
                yield session
                session.settle(0)
        finally:
            session.close()

    return running
