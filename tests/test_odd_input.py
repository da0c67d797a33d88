"""Input as people really write it gets the right result or a message, and never a traceback."""

import json

import pytest

from kvconform.cases import files
from kvconform.config import settings
from kvconform.core.errors import UsageError
from kvconform.results.messages import CorpusEntry
from kvconform.runner.corpus_file import CorpusFile

RING = {"format": 1, "suite": "ring", "actions": ["forward"]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("kvconform.toml", 'vllm = "~=0.35"', "is a range"),
        ("kvconform.toml", 'against = ">=0.30"', "is a range"),
        ("pyproject.toml", "[[tool.kvconform]]\nseed = 1", "write one table"),
        ("pyproject.toml", "[tool]\nkvconform = 3", "write one table"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        settings.from_file(tmp_path)


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    keys = ("cases", "out", "corpus", "baseline", "vllm", "against")
    (tmp_path / "kvconform.toml").write_text("".join(f'{key} = "~/x"\n' for key in keys))
    read = settings.from_file(tmp_path)
    assert {str(getattr(read, key)) for key in keys} == {"/home/me/x"}
    (tmp_path / "kvconform.toml").write_text('vllm = "~nobody-at-all/x"')
    assert settings.from_file(tmp_path).vllm == str(tmp_path / "~nobody-at-all/x")


def test_a_case_written_as_json_keeps_its_emoji(tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps(RING | {"title": "fire \N{FIRE}"}))
    assert files.load(tmp_path / "a.yaml").title == "fire \N{FIRE}"


def test_a_prefix_that_differs_from_a_request_only_in_case_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "{format: 1, suite: stores, actions: [submit: {request: Alpha, tokens: 9},"
        " submit: {request: B, tokens: 9, prefix: alpha}]}"
    )
    with pytest.raises(UsageError, match="did you mean 'Alpha'"):
        files.load(tmp_path / "a.yaml")


def test_a_corpus_whose_last_line_was_cut_off_goes_on(tmp_path):
    corpus = CorpusFile(settings.Settings(corpus=tmp_path))
    first, cut, last = (CorpusEntry(format=1, case=RING, behaviours=[name]) for name in "abc")
    corpus.add("ring", first)
    corpus.add("ring", cut)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert corpus.read("ring") == [first]
    corpus.add("ring", last)
    assert corpus.read("ring") == [first, last]


@pytest.mark.parametrize("name", ["summary.md", "report.json", "report.html", "junit.xml"])
def test_a_file_of_the_users_own_is_not_overwritten(kvconform, user_folder, name):
    (user_folder / name).write_text('{"mine": 1}')
    run = kvconform("run", "--out=.")
    assert (run.status, f"{name} is not kvconform's" in run.stderr) == (2, True)
    assert [path.read_text() for path in user_folder.iterdir()] == ['{"mine": 1}']
