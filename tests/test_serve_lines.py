"""A `vllm serve` line is taken as it stands in a script, and the known causes are consistent."""

import importlib.util
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.known_causes import known_causes
from kvconform.cases.signature import REMOVABLE
from kvconform.cli import main
from kvconform.config import serve_lines, settings
from kvconform.core.errors import UsageError
from kvconform.core.features import FEATURES
from kvconform.core.setups import RingSetup
from kvconform.rules import RULES

DOCS = Path(__file__).parents[1] / "docs"
CONFIG = '{"kv_connector": "NixlConnector", "x": "$HOME #1"}'
WORDS = ("my model", "-tp", "2", "--kv-transfer-config", CONFIG)
PLAIN = f"vllm serve 'my model' -tp 2 --kv-transfer-config '{CONFIG}'"


def lines_of(text):
    return settings.from_flags({"serve": text}).serve


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        f"$ {PLAIN}  # the usual one",
        f"nohup uv run /opt/bin/{PLAIN} > 'server.log' 2>&1 &",
        f"{PLAIN} 2>&1 | tee log",
        f'#!/bin/bash\nset -e\ncd /srv && exec {PLAIN} "$@"\n',
        PLAIN.replace(" -", " \\\n    -"),
        PLAIN.replace(" -", " \\ \r\n\t-") + "\r\n",
        PLAIN.replace(" -", "\N{NO-BREAK SPACE}-"),
        PLAIN.replace("vllm serve", "python -m vllm.entrypoints.openai.api_server"),
        PLAIN.replace("'my model'", "my\\ model"),
        "M='my model'\nFLAGS=\"-tp ${UNSET_HERE:-2}\"\n"
        + PLAIN.replace("'my model' -tp 2", '"$M" $FLAGS'),
        PLAIN.replace(f"'{CONFIG}'", '"' + CONFIG.replace('"', '\\"').replace("$", "\\$") + '"'),
    ],
)
def test_each_way_to_write_a_line_gives_the_same_words(text):
    [line] = lines_of(text)
    assert (line.words, line.env) == (WORDS, {})


def test_a_script_gives_each_line_its_own_variables_and_the_exported_ones():
    first, second = lines_of(
        f"export A=1 IP=$(hostname -I | cut -f1)\nB=2\nC='x y' {PLAIN} &\nenv D=$B {PLAIN}"
    )
    assert (first.env, second.env) == ({"A": "1", "C": "x y"}, {"A": "1", "D": "2"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("python serve.py", "no `vllm serve` command"),
        ("vllm serve $UNSET_HERE", "UNSET_HERE is not set"),
        ("vllm serve $(touch x)", "does not run"),
        ("vllm serve 'm", "not closed"),
        ("vllm serve m\n  -tp 2", "end the line before it"),
        ([PLAIN] * 3, "or two"),
        ("vllm serve " + "x" * 70_000, "limit"),
        (7, "expected a `vllm serve` command"),
    ],
    ids=range(8),
)
def test_what_only_a_shell_could_read_is_refused_by_name(text, said):
    with pytest.raises(UsageError, match=said):
        lines_of(text)


def test_init_keeps_both_lines_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secrets = ["HF_TOKEN=hush", "A=b c", "vllm", "serve", *WORDS, "--api-key", "hush", "hush"]
    assert main(["init", "--", "API_KEYS=hush", *secrets, "--", PLAIN]) == 0
    assert "hush" not in (tmp_path / "kvconform.toml").read_text()
    first, second = settings.from_file(tmp_path).serve
    assert (first.env, first.words, second.words) == ({"A": "b c"}, WORDS, WORDS)
    assert first.folder == tmp_path


@pytest.mark.parametrize(
    "text",
    [
        """vllm serve m --kv-transfer-config '{"kv_connector_extra_config": {"password": "zq"}}'""",
        """vllm serve m --kv-transfer-config='{"kv_connector_extra_config": {"api_key": "zq"}}'""",
        "vllm serve m --kv-transfer-config.kv_connector_extra_config.password zq",
        "vllm serve m --kv-transfer-config.kv_connector_extra_config.password=zq",
        "STORE=redis://me:zq@kv1 vllm serve m",
    ],
)
def test_a_replay_command_has_no_secret_of_a_line_and_all_else(text):
    [line] = serve_lines.parse(f"{text} --max-num-batched-tokens 64")
    [expected] = serve_lines.parse(f"{text.replace('zq', 'REMOVED')} --max-num-batched-tokens 64")
    assert [*serve_lines.parse(line.without_secrets())] == [expected]


def test_another_exception_in_the_function_of_a_known_crash_is_not_that_crash():
    [cause] = [c for c in known_causes() if "abort-before-scheduling" in c.cases]
    place = "no-crash-on-legal-input", "vllm/scheduler.py:_build_store_jobs"
    assert cause.shows_as((*place, "AssertionError at: assert keys"))
    assert not cause.shows_as((*place, "KeyError at: jobs[key]"))


def test_a_line_goes_with_no_other_subject_and_replaces_that_of_the_file():
    with pytest.raises(UsageError, match="leave out subject"):
        settings.from_flags({"serve": PLAIN, "subject": "reference"})
    in_file = settings.Settings(serve=PLAIN, scratch_store=True)
    other = in_file.overridden_by(settings.Settings(serve=f"{PLAIN} -pp 2"))
    assert not other.scratch_store
    assert not in_file.overridden_by(settings.Settings(subject="reference")).serve


def test_a_flag_of_vllms_is_refused_with_a_hint(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--kv-offloading-size=128"])
    assert "-- vllm serve" in capsys.readouterr().err


def test_the_findings_page_is_that_of_the_known_causes():
    spec = importlib.util.spec_from_file_location("make_findings", DOCS / "make_findings.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.render() == (DOCS / "findings.md").read_text()


def test_each_known_cause_names_real_things_and_agrees_with_its_cases():
    cases = {path.stem: case for path, case in files.load_folder(DOCS / "findings").items()}
    cases |= {path.stem: case for path, case in files.load_folder(files.BUNDLED).items()}
    for cause in known_causes():
        names = {n for c in cause.conditions if "=" not in c for n in c.lstrip("!").split("|")}
        assert names <= {*REMOVABLE, *FEATURES, *RingSetup.model_fields, "shutdown", "wait"}, (
            cause.title
        )
        rules = {place.split()[0].rstrip(":") for place in cause.places}
        assert rules <= RULES.keys(), cause.title
        last = f"0.{int(cause.fixed_in[2:]) - 1}.0" if cause.fixed_in else "0.36.0"
        listed = [f for name in cause.cases for f in cases[name].known_failures]
        is_its = [f.rule in rules and f.covers(f.subject, last) for f in listed]
        assert any(is_its) or not listed, cause.title
