import os
from pathlib import Path

import pytest

from kvconform.config.settings import Settings
from kvconform.runner.session import Session

SUBJECTS = Path(__file__).parents[1] / "subjects"


@pytest.fixture
def session(supervisor, tmp_path, monkeypatch):
    """Sessions share their children, so each release is imported once. Unless a test says
    otherwise they use the fast worker, to save time."""
    monkeypatch.setenv("PYTHONPATH", str(SUBJECTS), prepend=os.pathsep)
    return lambda **settings: Session(
        Settings(**{"out": tmp_path, "worker": "fast"} | settings), supervisor
    )
