"""The user's own list of known failures, each pinned to a saved case."""

import os
from pathlib import Path

from packaging.version import Version
from pydantic import BaseModel

from kvconform.cases import files
from kvconform.cases.format import Case, KnownFailure
from kvconform.errors import UsageError
from kvconform.report.model import Finding, Report
from kvconform.rules.checker import Violation
from kvconform.settings import Settings
from kvconform.setups import Strict
from kvconform.validation import FormatOne

_HEADING = "# Known failures: each passes CI for as long as its case fails in the same way.\n"


class Entry(KnownFailure):
    case: str
    """Relative to the baseline file."""
    where: str | None = None
    detail: str | None = None
    link: str | None = None

    def describes(self, violation: Violation) -> bool:
        mine = self.rule, self.where, self.detail
        return all(a in (None, b) for a, b in zip(mine, violation.place, strict=True))


class Baseline(Strict):
    format: FormatOne
    failures: tuple[Entry, ...] = ()


class Change(BaseModel):
    added: list[Entry] = []
    dropped: list[Entry] = []


def read(settings: Settings) -> list[tuple[Entry, Case]]:
    path = settings.baseline
    if not path.exists():
        return []
    baseline = files.load_as(
        Baseline, path, lambda data, at: (Entry if at else Baseline).model_fields
    )
    return [(entry, files.load(path.parent / entry.case)) for entry in baseline.failures]


def _pin(finding: Finding, report: Report, settings: Settings, link: str | None) -> Entry:
    saved = files.keep(settings.out / finding.case, settings.cases / "baseline")
    release = report.vllm and Version(report.vllm).release
    return Entry(
        subject=report.subject,
        vllm=f"=={release[0]}.{release[1]}.*" if release else None,
        rule=finding.rule,
        case=Path(os.path.relpath(saved, settings.baseline.parent)).as_posix(),
        where=finding.where,
        detail=finding.detail or None,
        link=link,
    )


def update(settings: Settings, report: Report, link: str | None) -> Change:
    """Add the report's failures and drop what it found fixed."""
    change, entries = Change(), list[Entry]()
    for entry, _ in read(settings):
        is_fixed = entry.case in report.fixed and entry.covers(report.subject, report.vllm)
        (change.dropped if is_fixed else entries).append(entry)
    seen: set[tuple[tuple[str, ...], frozenset[str]]] = set()
    # The shortest case of each kind: one shallow bug fails many of the regression cases.
    for finding in sorted(report.findings, key=lambda finding: finding.actions):
        kind = (finding.rule, finding.where, finding.detail, *finding.needs)
        is_covered = any(k == kind and f <= set(finding.features) for k, f in seen)
        if finding.fails and not is_covered:
            seen.add((kind, frozenset(finding.features)))
            entry = _pin(finding, report, settings, link)
            if all((e.case, e.vllm) != (entry.case, entry.vllm) for e in entries):
                change.added.append(entry)
    data = Baseline(format=1, failures=(*entries, *change.added))
    text = files.as_yaml(data.model_dump(mode="json", exclude_none=True), inline=False)
    try:
        if change.added or change.dropped or not settings.baseline.exists():
            settings.baseline.write_text(_HEADING + text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{settings.baseline}: {error.strerror}") from None
    return change
