"""What docs/findings.md says stays true."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from packaging.specifiers import SpecifierSet

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.cases.known_causes import known_causes
from kvconform.core.setups import EngineSetup
from kvconform_adapters.vllm.releases import import_paths

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

RELEASES = ("0.21.0", "0.22.1", "0.23.0", "0.24.0", "0.26.0", "0.27.1")
RELEASES += tuple(f"0.{minor}.0" for minor in range(28, 37))
EXTRA = "kv_connector_extra_config"
DOCS = Path(__file__).parents[2] / "docs"
WHOLE_PAGE = (DOCS / "findings.md").read_text()
BUNDLED = {path.stem: path for path in files.BUNDLED.rglob("*.yaml")}
CHANGES = [(c, name) for c in known_causes() for name in c.passes_with]
BY_TITLE = {cause.title: cause for cause in known_causes()}
OTHER_SUBJECTS = ("vllm:MooncakeStoreConnector", "vllm:NixlConnector")
LAYERS = {
    "state": {"model_type": "qwen3_next", "num_hidden_layers": 4},
    "window": {"model_type": "gemma2", "num_hidden_layers": 2},
    "attention_chunk": {"model_type": "llama4_text", "num_hidden_layers": 4},
    "full": {"model_type": "llama", "num_hidden_layers": 4},
}


def subject_with(cause, case, release):
    """One on which the case is listed as failing, and for which the cause is."""
    listed = [f.subject for f in case.known_failures if f.covers(f.subject, release)]
    usual = ["vllm:OffloadingConnector", "vllm:SimpleCPUOffloadConnector", "vllm:reference"]
    candidates = [*(s for s in [*usual, *OTHER_SUBJECTS] if s in listed), case.subject]
    return next((s for s in candidates if s and cause.is_in(s, release)), None)


def errors_in(run, path, case):
    assert run.run_case(path, case, optional=True).verdict != "inconclusive"
    report = run.take_report()
    assert report.stats.steps
    return [f for f in report.findings if f.fails or f.suspect == "engine"]


@pytest.mark.parametrize(("cause", "name"), CHANGES, ids=[name for _, name in CHANGES])
def test_the_case_names_its_cause_and_passes_with_the_stated_change(session, cause, name):
    case = files.load(path := BUNDLED[name])
    run = session(subject=subject_with(cause, case, "0.36.0"), vllm="0.36.0", worker="real")
    [finding] = errors_in(run, path, case)
    assert (finding.known, finding.cause.title) == (True, cause.title)
    changed = case.to_data() | {"setup": case.setup | yaml.safe_load(cause.passes_with[name])}
    assert errors_in(run, path, Case.model_validate(changed)) == []


def last_release_with(cause):
    return [release for release in RELEASES if release in SpecifierSet(cause.releases)][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause",
    sorted((c for c in known_causes() if BUNDLED.keys() & c.cases), key=last_release_with),
    ids=lambda cause: cause.cases[0],
)
def test_a_bundled_case_of_the_cause_is_recognised_as_that_cause(session, cause):
    release, named = last_release_with(cause), []
    for path in (BUNDLED[name] for name in cause.cases if name in BUNDLED):
        case = files.load(path)
        listed = (f.subject for f in case.known_failures if f.covers(f.subject, release))
        other = next((subject for subject in listed if cause.is_in(subject, release)), None)
        if subject := subject_with(cause, case, release) or other:
            run = session(subject=subject, vllm=release, worker="real")
            run.run_case(path, case, optional=True)
            named += [(f.cause and f.cause.title, f.where, f.detail) for f in run.report.findings]
    assert cause.title in [title for title, *_ in named], named


def dotted(line):
    """So that a workaround can add a key to the connector's config."""
    start, _, config = line.partition("  # ")[0].partition(" --kv-transfer-config ")
    config = json.loads(shlex.split(config)[0])
    keys = {f"kv_connector_extra_config.{k}": v for k, v in config.pop(EXTRA, {}).items()} | config
    words = (
        f"--kv-transfer-config.{k}={v if type(v) is str else json.dumps(v)}"
        for k, v in keys.items()
    )
    return f"{start} {shlex.join(words)}"


def with_the_difference(case, before, after):
    """The case with those keys changed in which two deployments differ."""
    gone = {*before.keys, *before.always} - {*after.keys, *after.always}
    setup = {key: value for key, value in case.setup.items() if key not in gone}
    setup |= {key: value for key, value in after.keys.items() if before.keys.get(key) != value}
    if {g.kind for g in before.model.groups} != {g.kind for g in after.model.groups}:
        setup["groups"] = after.model.shrunk(EngineSetup(**case.setup).largest_block)
    if before.kv_transfer_config != after.kv_transfer_config:  # its options are in its config now
        setup = {k: v for k, v in setup.items() if k not in ("lazy", "sync_load", "store_trigger")}
    return case.model_copy(update={"setup": setup})


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause", [c for c in known_causes() if c.workaround], ids=lambda c: c.cases[0]
)
def test_a_workaround_makes_the_cases_of_its_cause_pass(session, tmp_path, cause):
    release = "0.35.0" if cause.fixed_in else "0.36.0"
    for name in cause.cases:
        case = files.load(path := BUNDLED.get(name, DOCS / "findings" / f"{name}.yaml"))
        subject, config = subject_with(cause, case, release), case.kv_transfer_config
        run = session(subject=subject, kv_transfer_config=config, vllm=release, worker="real")
        [finding] = errors_in(run, path, case)
        kind = next(kind for kind in LAYERS if kind in EngineSetup(**case.setup).kinds)
        (model := tmp_path / "config.json").write_text(json.dumps(LAYERS[kind]))
        # These small models have no drafter, and the case keeps its own.
        line = re.sub(r"--speculative-config '.*?' ", "", dotted(finding.serve_line))
        line = line.replace("MODEL", str(model))
        if "--kv-transfer-config " in cause.workaround:
            worked_around = f"{line.partition(' --kv-transfer-config.')[0]} {cause.workaround}"
        else:
            worked_around = f"{line} {cause.workaround}"
        before, after = (
            session(serve=each, vllm=release).settings.deployment for each in (line, worked_around)
        )
        fixed = {"subject": after.subject, "kv_transfer_config": after.kv_transfer_config}
        if after.kv_transfer_config == before.kv_transfer_config:
            fixed = {"subject": subject, "kv_transfer_config": config}
        run = session(**fixed, vllm=release, worker="real")
        assert errors_in(run, path, with_the_difference(case, before, after)) == [], name


@pytest.mark.parametrize("link", sorted({*re.findall(r"\((findings/\S+\.yaml)\)", WHOLE_PAGE)}))
def test_the_case_at_serving_sizes_fails_on_its_release_and_not_once_fixed(session, link):
    case = files.load(DOCS / link)
    config = case.kv_transfer_config
    run = session(subject=case.subject, kv_transfer_config=config, vllm=case.vllm, worker="real")
    run.run_case(DOCS / link, case, optional=False)
    crashes = ("uncounted-slot", "pull-with-checksums", "past-the-last-hash")
    expected = {"crash"} if any(name in link for name in crashes) else {"corruption", "hang"}
    assert {f.consequence for f in run.report.findings} & expected
    errors = [f for f in run.report.findings if f.cause and not f.is_minor]
    assert any(Path(link).stem in BY_TITLE[f.cause.title].cases for f in errors)
    if case.vllm != "0.36.0":
        fixed = session(subject=case.subject, vllm="0.36.0", worker="real")
        assert fixed.run_case(DOCS / link, case, optional=True).verdict != "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finding", "says"),
    [
        ("victim", "resumed with a hit"),
        ("nixl-window", "null block"),
        ("deadlock", "0 requests run"),
    ],
)
def test_the_script_shows_it_without_kvconform(finding, says):
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths("0.36.0"))),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    command = [sys.executable, DOCS / "findings" / "scheduler_alone.py", finding]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert says in result.stderr.splitlines()[-1]
