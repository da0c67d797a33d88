import contextlib
import os
from pathlib import Path

import pytest

from kvconform.process.supervisor import Supervisor
from kvconform.session import Session
from kvconform.settings import Settings

_FIGURES = []


@pytest.fixture
def session(tmp_path, monkeypatch):
    """Opens sessions whose children can import `in_child`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with contextlib.closing(Supervisor()) as supervisor:
        yield lambda **settings: Session(Settings(out=tmp_path, **settings), supervisor)


@pytest.fixture
def measure(benchmark, request):
    """Runs a function once, and records the figures that it returns."""

    def run(function, *arguments):
        figures = benchmark.pedantic(function, arguments, rounds=1)
        benchmark.extra_info.update(figures)
        _FIGURES.append((request.node.name, figures))

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for name, figures in _FIGURES:
        terminalreporter.line(name)
        for label, value in figures.items():
            terminalreporter.line(f"  {label}: {round(value, 2)}")
