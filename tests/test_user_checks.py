"""Checks that a user names in the settings."""

import re
from pathlib import Path

import pytest

from kvconform.config.plugins import SubjectChoice
from kvconform.core.errors import UsageError
from kvconform.rules import Checker

MANUAL = (Path(__file__).parents[1] / "docs" / "guides" / "machines.md").read_text()
CHECK = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
SETTINGS = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
SEARCH = ("run", "--no-cases", "--examples=30", "--search=walker")


@pytest.fixture
def with_check(user_folder):
    (user_folder / "kvconform.toml").write_text(SETTINGS)
    return (user_folder / "my_checks.py").write_text


def test_it_fails_a_search_and_a_replay_and_a_baseline_may_list_it(kvconform, with_check):
    with_check(CHECK)
    run = kvconform(*SEARCH, "--suite=stores")
    finding = run.report["findings"][0]
    assert (run.status, finding["rule"]) == (1, "loads-are-short")
    assert re.search(r"loads \d\d tokens", finding["message"])
    assert kvconform(*finding["replay"].split()[1:]).status == 1
    assert kvconform("baseline").status == 0
    assert kvconform(*SEARCH, "--suite=stores").status == 0


def test_it_has_not_held_if_its_events_never_came(kvconform, with_check):
    with_check(CHECK)
    run = kvconform(*SEARCH, "--suite=ring", "-v")
    assert (run.status, run.report["rules"]["loads-are-short"]) == (0, "not exercised")
    assert "loads-are-short: none of its events came" in run.stdout


def test_its_own_bug_is_not_the_subjects(kvconform, with_check):
    with_check(CHECK.replace("event.external_tokens <=", "event.tokens <="))
    run = kvconform(*SEARCH, "--suite=stores")
    assert (run.status, run.report["findings"]) == (3, [])
    assert "the check loads-are-short raised AttributeError" in run.stdout


def test_a_misspelt_handler_is_an_error():
    with pytest.raises(TypeError, match="on_grant names no event; did you mean 'on_granted'"):
        type("Mine", (Checker,), {"on_grant": print})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("on_granted", "granted", "could never fail"),
        ("loads-are-short", "lookup-shape", "the name of another rule"),
        ("loads-are-short", "../x", "needs a `name`"),
        ('"corruption"', '"bad"', "needs a `consequence`"),
        ("(Checker)", "", "not a subclass"),
    ],
)
def test_a_check_that_cannot_work_is_refused(tmp_path, monkeypatch, device, old, new, message):
    module = f"checks_{abs(hash(new))}"
    (tmp_path / f"{module}.py").write_text(CHECK.replace(old, new))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=message):
        SubjectChoice(name="reference", checks=(f"{module}:LoadsAreShort",)).load()
