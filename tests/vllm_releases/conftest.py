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


@pytest.fixture
def broken_rules(session, tmp_path):
    def replay(case, connector=None, **settings):
        if connector:
            config = {"kv_connector": connector, "kv_connector_module_path": "feature_connectors"}
            settings["kv_transfer_config"] = config
        run = session(**{"vllm": "0.36.0"} | settings)
        result = run.run_case(tmp_path, case, optional=False)
        assert result.verdict != "inconclusive", result
        assert run.report.stats.steps or result.verdict == "fail"
        return {f.rule for f in run.report.findings if f.fails or f.suspect == "engine"}

    return replay
