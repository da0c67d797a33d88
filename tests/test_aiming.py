"""`--target`, `[setup]` and `--exitfirst`, and changed lines in modules that are loaded already."""

import importlib

import pytest

from kvconform.config import settings
from kvconform.core.errors import UsageError
from kvconform.coverage import probes
from kvconform.coverage.aim import Aim, Target

SEARCH = "run", "--suite=lifecycle", "--no-cases", "--search=walker"
MODULE = """\
import functools
def logged(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))
class Scheduler:
    @logged
    def schedule(self, tokens):
        if tokens > 8:
            return "chunk"
        return "whole"
def other():
    return 1
"""
TRACEBACK = """\
(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:1] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:1]   File "/srv/api/main.py", line 3, in serve
(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:1]   File "/opt/{name}.py", line 90, in schedule
"""


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    name = f"engine_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    probes.forget_aimed_lines()


def missed_after_a_call(module, aim):
    aim.measure_outside_the_connector([module.__name__])
    assert module.Scheduler().schedule(9) == "chunk"
    measured = probes.measured[f"{module.__name__}.py"]
    return measured.total("line"), measured.missed("line")


@pytest.mark.parametrize("given", ["{name}.py:schedule", "./{name}.py:Scheduler.schedule", "log"])
def test_a_target_is_a_function_or_a_traceback_from_another_machine(loaded, tmp_path, given):
    text = TRACEBACK.format(name=loaded.__name__)
    (tmp_path / "log").write_text(text, encoding="utf-8-sig", newline="\r\n")
    target = Target.read(given.format(name=loaded.__name__), tmp_path)
    assert missed_after_a_call(loaded, Aim(targets=(target,))) == (3, [9])


def test_the_changed_lines_of_the_engine_are_measured(loaded, tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / f"{loaded.__name__}.py").write_text(MODULE.replace("whole", "all").replace("8", "4"))
    assert missed_after_a_call(loaded, Aim(base=(str(base),))) == (2, [9])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{name}.py:shedule", "has no shedule; did you mean 'schedule'"),
        ("absent.py:schedule", "has loaded no file absent.py"),
        ("schedule", "neither FILE.py:FUNCTION nor a file"),
        ("{name}.py", "holds no Python traceback"),
    ],
)
def test_a_target_that_names_nothing_is_refused(loaded, tmp_path, given, message):
    def aim():
        target = Target.read(given.format(name=loaded.__name__), tmp_path)
        Aim(targets=(target,)).measure_outside_the_connector([])

    with pytest.raises(UsageError, match=message):
        aim()


def test_a_search_has_the_pinned_keys_and_says_which_target_lines_ran(kvconform, user_folder):
    (user_folder / "kvconform.toml").write_text("[setup]\nsync-load = true\nhost_blocks = 64\n")
    run = kvconform(
        *SEARCH, "--examples=12", "--target=kvconform_reference/host_tier.py:reserve", "-v"
    )
    assert run.status == 0
    assert run.report["rules"]["sync-load-before-use"] == "held"
    assert run.report["rules"]["recv-after-data"] == "not exercised"
    words = " ".join(run.stdout.split())
    assert "the search has only sync_load = True" in words
    assert "target lines that never ran: kvconform_reference/host_tier.py:" in words


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rank = 2", "unknown set-up key 'rank'; did you mean 'ranks'"),
        ("ranks = 0", "ranks: Input should be greater"),
        ("groups = [{blocksize = 8}]", "did you mean 'block_size'"),
        ("match_unit = 2", "match_unit needs a group of states"),
    ],
)
def test_a_wrong_pinned_key_is_named(tmp_path, line, message):
    (tmp_path / "kvconform.toml").write_text(f"[setup]\n{line}\n")
    with pytest.raises(UsageError, match=message):
        settings.from_file(tmp_path)


@pytest.mark.parametrize("options", [[], ["--no-cases", "-n2"]])
def test_exitfirst_stops_at_the_first_failure(kvconform, options):
    run = kvconform(
        "run", "reference:wrapping-ring", "--suite=ring", "--seconds=900", "-x", *options
    )
    assert run.status == 1
    assert run.report["inconclusive"] == ["--exitfirst stopped the run at its first failure"]
    assert (run.out / run.report["findings"][0]["case"]).exists()
