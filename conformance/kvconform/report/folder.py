"""The output folder: the report in its four forms, and each finding's case, trace and issue."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvconform.cases import files as case_files
from kvconform.core.errors import UsageError
from kvconform.report import issue, junit, markdown, page, perfetto
from kvconform.report.findings import as_typed, replay_command_from
from kvconform.results.report import Report, unexcused

LOG_HEADING = "kvconform wrote this log, and the next run in this folder deletes it."
MATRIX = "matrix.json"
_OUR_BEGINNINGS = {
    "report.json": r'\{\s*"format": ?1,\s*"subject"',
    "report.html": r"(?s)<!doctype html>.*<title>\w+: kvconform,",
    "junit.xml": r'(?s).*<testsuite name="kvconform:',
    "summary.md": r"## kvconform: ",
}
_UNFINISHED = "the run did not finish: it is still going, was killed, or stopped with an error"


def _refuse_to_overwrite(folder: Path, beginnings: Mapping[str, str] = _OUR_BEGINNINGS) -> None:
    for name, beginning in beginnings.items():
        with contextlib.suppress(OSError), (folder / name).open(errors="replace") as file:
            if (text := file.read(1000)) and not re.match(beginning, text):
                raise UsageError(
                    f"--out: {folder / name} is not kvconform's, and would be overwritten; "
                    "choose another folder"
                )


def begin(folder: Path) -> None:
    """Take back the last run's verdict, so that it cannot be read as this one's."""
    write(Report(not_checked=unexcused(_UNFINISHED)), folder)
    for log in folder.glob("logs/*.log"):
        with contextlib.suppress(OSError), log.open(errors="replace") as file:
            if file.read(len(LOG_HEADING)) == LOG_HEADING:
                log.unlink()


def take_back(folder: Path) -> None:
    """As `begin`, for a command that cannot start. It makes no folder, and keeps the logs."""
    with contextlib.suppress(UsageError):
        if (folder / "report.json").exists() and Report.read(folder / "report.json").subject:
            write(Report(not_checked=unexcused(_UNFINISHED)), folder)


def take_back_the_matrix(folder: Path) -> None:
    _refuse_to_overwrite(folder, {MATRIX: _OUR_BEGINNINGS["report.json"]})
    (folder / MATRIX).unlink(missing_ok=True)


def save(texts: Mapping[str, str], folder: Path) -> None:
    for name, text in texts.items():
        try:
            (folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--out: cannot write {folder / name}: {error.strerror}") from None


def make(folder: Path, parts: Sequence[str] = ("cases/scaled", "traces", "issues")) -> None:
    """A new folder is hidden from git. One that exists already may hold the user's own files."""
    try:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("# Written by kvconform.\n*\n")
        for name in parts:
            (folder / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out: cannot create {folder}: {error.strerror}") from None


def write(report: Report, folder: Path) -> Path:
    _refuse_to_overwrite(folder)
    make(folder)
    traces = (finding.trace for finding in report.findings if finding.trace)
    timelines = {name: perfetto.loads((folder / name).read_text("utf-8")) for name in traces}
    logs = sorted(f"logs/{log.name}" for log in folder.glob("logs/*.log"))
    forms = {
        "report.json": report.model_dump_json(indent=2) + "\n",
        "report.html": page.render(report, timelines, logs),
        "junit.xml": junit.render(report),
        "summary.md": markdown.render(report),
    }
    save(forms, folder)
    for finding in report.findings:
        with contextlib.suppress(UsageError):  # a case may be too long to be read back
            case = case_files.load(folder / finding.case)
            save({finding.issue: issue.render(finding, case, report.device)}, folder)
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
        save({name: files[name] for name in finding.files}, folder)
        finding.replay = replay_command_from(as_typed(folder), finding)


def merge(sources: Sequence[Path], folder: Path) -> Report:
    merged, files = Report(), dict[str, str]()
    for source in dict.fromkeys(path.resolve() for path in sources):
        path = source / "report.json" if source.is_dir() else source
        part = Report.read(path)
        mine, theirs = ((r.subject, r.vllm, r.device) for r in (merged, part))
        if merged.subject and part.subject and mine != theirs:
            raise UsageError(f"{path} is a report on {part.title}, not on {merged.title}")
        files |= attachments(part, path.parent)
        merged.absorb(part)
    for count in {count for _, count in merged.shards}:
        if missing := [
            f"{i}/{count}" for i in range(1, count + 1) if (i, count) not in merged.shards
        ]:
            merged.mark_inconclusive(f"there is no report from shard {', '.join(missing)}")
    adopt(merged, files, folder)
    return merged
