"""Turns what the child found into a finding, and into a case that records its subject."""

import hashlib
import json
import os
import shlex
from pathlib import Path
from typing import Any

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.cases.known_causes import conditions_in, known_causes
from kvconform.cases.signature import kind_of
from kvconform.config.settings import Settings
from kvconform.config.trust import untrusted_parts
from kvconform.core.features import CONDITIONS, names_in
from kvconform.core.redaction import redacted, without_secrets
from kvconform.core.setups import EngineSetup
from kvconform.core.validation import expanded, is_version
from kvconform.results.messages import Found, SubjectInfo
from kvconform.results.report import Cause, Finding
from kvconform.results.standing import ALREADY_KNOWN
from kvconform.rules import RULES
from kvconform.rules.comparison import NoWorseThanTheBase
from kvconform.rules.engine_health import REFUSAL

REPLAY_FOLDER = "replay"
"""Where a finding's replay command writes, so that it does not replace the original report."""


def _anchored(release: str) -> str:
    return release if is_version(release) else str(expanded(release).resolve())


def _remembered(settings: Settings) -> dict[str, Any]:
    release = _anchored(settings.vllm) if settings.vllm and settings.family != "reference" else None
    config = without_secrets(settings.kv_transfer_config)
    return {"subject": settings.subject_name, "vllm": release, "kv_transfer_config": config}


def as_typed(path: Path) -> str:
    path = path.absolute()
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _replay_command(case: Case, path: Path, settings: Settings, needs_the_base: bool) -> str:
    words = ["kvconform", "replay", as_typed(path)]
    lines = (line.without_secrets() for line in settings.serve if not line.folder)
    words += [f"--serve={redacted(line)}" for line in lines]
    for key, value in untrusted_parts(case).items():
        if settings.serve and key != "vllm":
            continue
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{key.replace('_', '-')}", text]
    if needs_the_base and settings.against:
        words += ["--against", _anchored(settings.against)]
    if settings.device not in (None, "sim"):
        words += ["--device", settings.device_name]
    words += ["--worker", settings.worker] * (settings.worker != "auto")
    if "watchdog" in settings.model_fields_set:
        words += ["--watchdog", f"{settings.watchdog:g}"]
    words += ["--strict"] * settings.strict
    return shlex.join([*words, "--out", as_typed(settings.out / REPLAY_FOLDER)])


def replay_options(finding: Finding) -> list[str]:
    """The options of the finding's replay command, without `--out`."""
    options = shlex.split(finding.replay)[3:]
    return options[:-2] if options[-2:-1] == ["--out"] else options


def replay_command_from(folder: str, finding: Finding) -> str:
    """The finding's replay command, for an output folder that has been moved to `folder`."""
    case, out = (str(Path(folder, name)) for name in (finding.case, REPLAY_FOLDER))
    return shlex.join(["kvconform", "replay", case, *replay_options(finding), "--out", out])


def _in_full(case: Case, subject: SubjectInfo) -> dict[str, Any]:
    if SUITES[case.suite].setup is not EngineSetup:
        return case.setup
    setup = EngineSetup(**subject.space.defaults_with(subject.options) | case.setup)
    return setup.model_dump(mode="json", exclude_defaults=True)


def _cause_of(found: Found, case: Case, subject: SubjectInfo) -> Cause | None:
    """The known cause that fits. If several do, the one that lists this case, or the narrowest."""
    present = {*subject.always_on, *names_in(case.setup), *conditions_in(case.kv_transfer_config)}
    # What every example has may be needed too, although no test could take it away.
    needed = {*found.signature.conditions, *subject.always_on, *present.difference(CONDITIONS)}
    causes = [
        cause
        for cause in known_causes()
        if cause.is_in(subject.name, subject.vllm_version)
        and cause.shows_as(found.violation.place)
        and not cause.first_unmet(needed, present)
    ]
    if not causes:
        return None
    cause = max(causes, key=lambda c: (c.has_a_case_titled(case.title), len(c.conditions)))
    return Cause.of(cause)


def describe(
    found: Found,
    replayed: Case | None,
    after_seconds: float,
    settings: Settings,
    subject: SubjectInfo,
    title: str,
) -> tuple[Finding, Case]:
    violation = found.violation
    case = replayed or Case.model_validate(found.case | {"title": violation.message})
    case = case.model_copy(update=_remembered(settings))
    if settings.deployment:  # so that the case means the same without the line
        case = case.model_copy(update={"setup": _in_full(case, subject)})
    digest = hashlib.sha256(files.dumps(case).encode()).hexdigest()[:6]
    path = Path("cases", f"{violation.rule}-{digest}.yaml")
    known = [f.rule for f in case.known_failures if f.covers(subject.name, subject.vllm_version)]
    if not subject.detects_races and violation.consequence == "corruption":
        # There a race shows under whichever rule first meets the wrong bytes.
        known += [violation.rule for rule in known if RULES[rule].consequence == "corruption"]
    needs_the_base = (
        violation.rule == NoWorseThanTheBase.name or kind_of(violation.detail) == REFUSAL
    )
    finding = Finding(
        **vars(violation),
        warning=found.standing in ("warning", "old warning", "engine"),
        baselined=found.standing in ("base", "baseline"),
        new=bool(settings.against) and found.standing not in ALREADY_KNOWN,
        link=found.entry.link if found.entry else None,
        cause=_cause_of(found, case, subject),
        serve_line=found.serve_line,
        subject=title,
        case=str(path),
        trace=f"traces/{path.stem}.json" if found.timeline else None,
        scaled_case=f"cases/scaled/{path.name}" if found.scaled else None,
        departures=found.scaled.departures if found.scaled else None,
        title=case.title if case.title != violation.message else None,
        actions=len(case.actions),
        setup=case.setup,
        steps=[str(action) for action in case.actions],
        origin="case" if replayed else "search",
        found_after_s=0.0 if replayed else round(after_seconds, 3),
        known=violation.rule in known,
        needs=sorted(found.signature.needs),
        features=sorted(found.signature.features),
        pressure=sorted(found.signature.pressure),
        workload=sorted(found.signature.workload),
        preexisting=found.standing in ("base", "old warning"),
        lines=found.lines,
        logged_errors=found.logged_errors,
        reduced=found.is_reduced,
        suspect="engine" if found.engines_order else found.suspect,
        suspect_reason=found.engines_order,
        rate=found.rate,
        replay=_replay_command(case, settings.out / path, settings, needs_the_base),
    )
    return finding, case
