"""The user's own list of known failures, each pinned to a saved case."""

import os
from pathlib import Path

from pydantic import BaseModel

from kvconform.cases import files
from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.setups import Strict
from kvconform.core.validation import FormatOne, parsed_version, suggestion
from kvconform.results.report import Finding, Report
from kvconform.rules import RULES

_HEADING = "# Known failures: each passes CI for as long as its case fails in the same way.\n"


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
    for rule in (entry.rule for entry in baseline.failures if entry.rule not in RULES):
        if not settings.checks:
            raise UsageError(f"{path}: unknown rule {rule!r}; {suggestion(rule, RULES)}")
    return [(entry, files.load(path.parent / entry.case)) for entry in baseline.failures]


def _pin(finding: Finding, report: Report, settings: Settings, link: str | None) -> Entry:
    saved = files.keep(settings.out / finding.case, settings.cases / "baseline")
    version, conditions = parsed_version(report.vllm), finding.signature.conditions
    if finding.workload is None:  # or the entry would excuse failures that need less than its case
        conditions |= Signature.of(finding.signature.place, files.load(saved)).workload
    return Entry(
        subject=report.subject,
        vllm=f"=={version.major}.{version.minor}.*"
        if version and not version.is_devrelease
        else None,
        rule=finding.rule,
        case=Path(os.path.relpath(saved, settings.baseline.parent)).as_posix(),
        where=finding.where,
        detail=finding.detail or None,
        link=link,
        conditions=tuple(sorted(conditions)),
    )


def update(settings: Settings, report: Report, link: str | None) -> Change:
    """Add the report's failures, and drop the entries that it found fixed or changed."""
    change, entries = Change(), list[Entry]()
    for entry, _ in read(settings):
        is_over = entry.case in (*report.fixed, *report.changed)
        is_over &= entry.covers(report.subject, report.vllm)
        (change.dropped if is_over else entries).append(entry)
    for finding in (finding for finding in report.findings if finding.fails):
        entry = _pin(finding, report, settings, link)
        if all((e.case, e.vllm) != (entry.case, entry.vllm) for e in (*entries, *change.added)):
            change.added.append(entry)
    data = Baseline(format=1, failures=(*entries, *change.added))
    text = files.as_yaml(data.model_dump(mode="json", exclude_none=True), inline=False)
    try:
        if change.added or change.dropped or not settings.baseline.exists():
            settings.baseline.write_text(_HEADING + text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{settings.baseline}: {error.strerror}") from None
    return change
