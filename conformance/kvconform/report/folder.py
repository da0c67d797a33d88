"""The output folder: the report in its four forms, and each finding's case and trace."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvconform.errors import UsageError
from kvconform.report import junit, markdown, page, perfetto
from kvconform.report.findings import as_typed
from kvconform.report.model import Report


def make(folder: Path) -> None:
    try:
        for name in ("cases", "traces"):
            (folder / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out: cannot create {folder}: {error.strerror}") from None


def write(report: Report, folder: Path) -> Path:
    make(folder)
    traces = (finding.trace for finding in report.findings if finding.trace)
    timelines = {name: perfetto.loads((folder / name).read_text("utf-8")) for name in traces}
    forms = {
        "report.json": report.model_dump_json(indent=2) + "\n",
        "report.html": page.render(report, timelines),
        "junit.xml": junit.render(report),
        "summary.md": markdown.render(report),
    }
    for name, text in forms.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "report.html"


def attachments(report: Report, folder: Path) -> dict[str, str]:
    """The files that have to travel with a report to another folder or machine."""
    names = (name for finding in report.findings for name in finding.files)
    try:
        return {name: (folder / name).read_text(encoding="utf-8") for name in names}
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}; its report names it") from None


def adopt(report: Report, files: Mapping[str, str], folder: Path) -> None:
    """Save the files of the findings that remain after a merge, and replay them from here."""
    make(folder)
    for finding in report.findings:
        for name in finding.files:
            (folder / name).write_text(files[name], encoding="utf-8")
        command, verb, _, *options = shlex.split(finding.replay)
        finding.replay = shlex.join([command, verb, as_typed(folder / finding.case), *options])


def merge(sources: Sequence[Path], folder: Path) -> Report:
    merged, files = Report(), dict[str, str]()
    for source in dict.fromkeys(path.resolve() for path in sources):
        path = source / "report.json" if source.is_dir() else source
        part = Report.read(path)
        if merged.subject and part.title != merged.title:
            raise UsageError(f"{path} is a report on {part.title}, not on {merged.title}")
        files |= attachments(part, path.parent)
        merged.absorb(part)
    for count in {count for _, count in merged.shards}:
        if missing := [
            f"{i}/{count}" for i in range(1, count + 1) if (i, count) not in merged.shards
        ]:
            merged.inconclusive.append(f"there is no report from shard {', '.join(missing)}")
    adopt(merged, files, folder)
    return merged
