import re

import pytest

from kvconform.cases import files
from kvconform.config import settings
from kvconform.config.settings import Settings
from kvconform.config.trust import replay_settings
from kvconform.core.errors import UsageError

CLEAN = """\
format: 1
title: Café
suite: lifecycle
setup:
  groups: [{block_size: 8}]
actions:
  - submit: {request: A, tokens: 9}
  - step: {}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "case.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.load(path)

    return write_and_load


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "---\n# a comment\n" + CLEAN + "\n\n",
        CLEAN.replace("step: {}", "step"),
        CLEAN.replace("step: {}", "step:"),
        CLEAN.replace("tokens: 9", 'tokens: "9"'),
    ],
)
def test_a_case_as_people_save_it_reads_like_a_clean_one(load, typed):
    assert load(typed) == load(CLEAN)


def test_every_bundled_case_survives_being_written(load):
    cases = files.load_folder(files.BUNDLED).values()
    assert [load(files.dumps(case)) for case in cases] == list(cases) != []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("submit", "sumbit"),
            ":7: actions[0].sumbit: unknown name; did you mean 'submit'",
        ),
        (
            CLEAN.replace("tokens", "token"),
            ":7: actions[0].submit.token: unknown name; did you mean",
        ),
        (CLEAN.replace("9", "-1"), ":7: actions[0].submit.tokens: Input should be greater"),
        (CLEAN.replace("9", "99999"), "should be less than 32768"),
        (CLEAN.replace("block_size", "blocksize"), ":5: setup.groups[0].blocksize: unknown name"),
        (
            CLEAN.replace("lifecycle", "lifecyle"),
            ":3: suite: unknown suite 'lifecyle'; did you mean",
        ),
        (CLEAN.replace("lifecycle", "ring"), "setup.groups: unknown name"),
        (CLEAN.replace("format: 1", "format: 2\nnew: 1"), ":1: format: format 2 is not known"),
        (CLEAN.replace("format: 1\n", ""), "format: Field required"),
        (CLEAN + "vllm: 0.30\n", ":9: vllm: write the version in quotes"),
        (
            CLEAN + "known_failures: [{subject: x, rule: slot-owner}]",
            "did you mean 'slot-ownership'",
        ),
        (
            CLEAN + "known_failures: [{subject: x, vllm: old, rule: lookup-shape}]",
            "Invalid specifier",
        ),
        (CLEAN + "  - step: {}\n    abort: {}\n", "actions[2]: an action is one name"),
        (CLEAN + "suite: ring\n", ":9: not valid YAML: suite is given twice"),
        (CLEAN + "a: &a [1]\nb: *a\n", ":10: not valid YAML: aliases are not allowed"),
        (CLEAN + "a: !!python/object/apply:os.getcwd []\n", ":9: not valid YAML"),
        (CLEAN + "a: " + "[" * 5000, "nested deeper than the limit"),
        (CLEAN + "  - step\n" * 2000, "at most 2000 items"),
        (CLEAN + "#" * 2**20, "larger than the limit"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("", "expected keys with values"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_case_names_file_field_and_cause(load, content, message):
    with pytest.raises(UsageError, match=f"case.yaml.*{re.escape(message)}"):
        load(content)


@pytest.mark.parametrize(
    ("remembered", "vouching"),
    [
        ("subject: evil.module:factory", {"subject": "evil.module:factory"}),
        ("subject: 'vllm:prefetch'\nvllm: /some/folder", {"vllm": "/some/folder"}),
        (
            "kv_transfer_config: {kv_connector: X, kv_connector_module_path: evil}",
            {"kv_transfer_config": {"kv_connector": "X", "kv_connector_module_path": "evil"}},
        ),
    ],
)
def test_code_that_only_the_case_names_is_refused(load, tmp_path, remembered, vouching):
    case = load(CLEAN + remembered)
    with pytest.raises(UsageError, match="only the case names it"):
        replay_settings(tmp_path, case, Settings(), Settings())
    for from_file, flags in (
        (Settings(**vouching), Settings()),
        (Settings(), Settings(**vouching)),
    ):
        assert replay_settings(tmp_path, case, from_file, flags).given().items() >= vouching.items()


def test_a_flag_replaces_the_subject_that_a_case_remembers(load, tmp_path):
    case = load(CLEAN + "subject: 'vllm:X'\nkv_transfer_config: {kv_connector_module_path: evil}")
    chosen = replay_settings(tmp_path, case, Settings(), Settings(subject="reference"))
    assert (chosen.subject_name, chosen.kv_transfer_config) == ("reference", None)


@pytest.mark.parametrize(
    ("name", "header"), [("kvconform.toml", "\ufeff"), ("pyproject.toml", "[tool.kvconform]\r\n")]
)
def test_settings_come_from_the_nearest_file_and_yield_to_flags(tmp_path, name, header):
    (tmp_path / name).write_text(header + 'seconds = 5\nseed = 3\nno-cases = true\ncases = "mine"')
    (tmp_path / "below").mkdir()
    chosen = settings.from_file(tmp_path / "below").overridden_by(Settings(examples=9))
    assert (chosen.seconds, chosen.examples, chosen.seed, chosen.no_cases) == (None, 9, 3, True)
    assert chosen.cases == tmp_path / "mine"


SERVICE = '[[service]]\ncommand = "a {port}"\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("kvconform", "# second = 1\nseed = 1\nsecond = 5", ":3: second: .*mean 'seconds'"),
        ("kvconform", "seed = 1\r\nno-case = true", ":2: no_case: .*mean 'no_cases'"),
        ("kvconform", "\nvllm = 0.30", ":2: vllm: write the version in quotes"),
        ("kvconform", '\nclaims = ["prompt-relase"]', ":2: claims.*mean 'prompt-release'"),
        ("kvconform", "seed = 1\nmodel = {layer = 2}", ":2: model.layer: .*mean 'layers'"),
        ("kvconform", f"{SERVICE}timeout = 1\n{SERVICE}timeout = 0", r":6: service\[1\].timeout"),
        ("kvconform", "a = " + "[" * 5000, ": not valid TOML"),
        ("pyproject", "[a]\nsede = 1\n[tool.kvconform]\nsede = 1", ":4: sede: .*mean 'seed'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_setting_is_named_with_its_line(tmp_path, name, text, message):
    (tmp_path / f"{name}.toml").write_text(text)
    with pytest.raises(UsageError, match=rf"{name}\.toml{message}"):
        settings.from_file(tmp_path)
