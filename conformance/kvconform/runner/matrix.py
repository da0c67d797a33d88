"""One subject's cases and findings on a range of vLLM releases."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, computed_field

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.validation import is_version
from kvconform.process.supervisor import Supervisor
from kvconform.report import folder
from kvconform.results.report import EXIT_STATUS, Report
from kvconform.runner.session import Session, regression_cases

MAX_RELEASES = 40
_MARKS = {"pass": "ok", "fail": "FAIL", "inconclusive": "?", "skipped": "-", "cannot load": "ERROR"}


def parse_releases(text: str | None) -> list[str]:
    """`0.28..0.31,0.36.0` is each minor release of the range, and then the one named."""
    releases: list[str] = []
    for part in (part.strip() for part in (text or "").split(",")):
        if span := re.fullmatch(r"v?(\d+)\.(\d+)(\.\d+)? *\.\. *v?\1\.(\d+)(\.\d+)?", part):
            major, first, first_patch, last, last_patch = span.groups("")
            minors = range(int(first), int(last) + 1)[: MAX_RELEASES + 1]
            if not minors:
                raise UsageError(f"--vllm: the range {part} must begin with the older release")
            patches = {minors[0]: first_patch, minors[-1]: last_patch}
            releases += [f"{major}.{minor}{patches.get(minor, '')}" for minor in minors]
        elif part and (is_version(part) or Path(part).expanduser().is_dir()):
            releases.append(part)
        else:
            raise UsageError("--vllm: expected releases such as 0.28..0.36 or 0.29.0,0.36.0")
    if len(releases) > MAX_RELEASES:
        raise UsageError(f"--vllm: more than the limit of {MAX_RELEASES} releases")
    return list(dict.fromkeys(releases))


class Row(BaseModel):
    case: str
    results: dict[str, str] = {}
    """The verdict on each release."""
    rules: dict[str, list[str]] = {}
    """The rules that it breaks on each."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_bad(self) -> str | None:
        return next((name for name, result in self.results.items() if result == "fail"), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_good(self) -> str | None:
        """The first release that passes after the last one that fails."""
        good = None
        for name, result in self.results.items() if self.first_bad else ():
            good = None if result == "fail" else good or (name if result == "pass" else None)
        return good


class Matrix(BaseModel):
    format: Literal[1] = 1
    subject: str
    releases: dict[str, str] = {}
    """The verdict of the whole run on each, or `cannot load`."""
    problems: dict[str, str] = {}
    rows: list[Row] = []

    @classmethod
    def fill(cls, settings: Settings, releases: Sequence[str], say: Callable[[str], None]) -> Self:
        matrix = cls(subject=settings.subject_name)
        cases, found = regression_cases(settings), dict[Path, Case]()
        with contextlib.suppress(KeyboardInterrupt):
            for release in releases:
                say(f"vLLM {release}")
                with matrix._session(settings, release) as session:
                    if session:
                        matrix._replay(session, release, cases | found)
                        found |= matrix._search(session, release)
            # What a later release's search found has yet to be tried on the earlier ones.
            for release in releases:
                rest = {p: c for p, c in found.items() if release not in matrix._row(p).results}
                if rest and matrix.releases[release] != "cannot load":
                    say(f"vLLM {release}, with the cases that were found")
                    with matrix._session(settings, release) as session:
                        if session:
                            matrix._replay(session, release, rest)
        for release in releases:
            matrix.releases.setdefault(release, "inconclusive")
        for row in matrix.rows:
            row.results = {release: row.results.get(release, "skipped") for release in releases}
        return matrix

    @contextlib.contextmanager
    def _session(self, settings: Settings, release: str) -> Iterator[Session | None]:
        out = settings.out / re.sub(r"[^\w.]+", "-", f"vllm-{release}")
        with contextlib.closing(Supervisor()) as supervisor:
            try:
                session = Session(
                    settings.model_copy(update={"vllm": release, "out": out}), supervisor
                )
                self.subject = session.settings.subject_name
                session.suites  # noqa: B018 (fetches the release and loads the subject)
            except UsageError as error:
                folder.take_back(out)
                self.releases[release], self.problems[release] = "cannot load", str(error)
                yield None
                return
            yield session
            self._conclude(release, session.report)

    def _conclude(self, release: str, report: Report) -> None:
        if self.releases.get(release, "pass") == "pass" or report.verdict == "fail":
            self.releases[release] = report.verdict
        if report.inconclusive:
            self.problems.setdefault(release, report.inconclusive[0])

    def _row(self, path: Path) -> Row:
        is_bundled = path.is_relative_to(files.BUNDLED)
        name = str(path.relative_to(files.BUNDLED) if is_bundled else path)
        if not any(row.case == name for row in self.rows):
            self.rows.append(Row(case=name))
        return next(row for row in self.rows if row.case == name)

    def _replay(self, session: Session, release: str, cases: dict[Path, Case]) -> None:
        for path, case in cases.items():
            if case.suite in session.suites:
                earlier, row = len(session.report.findings), self._row(path)
                row.results[release] = session.run_case(path, case, optional=True).verdict
                if rules := [f.rule for f in session.report.findings[earlier:] if f.fails]:
                    row.rules[release] = rules

    def _search(self, session: Session, release: str) -> dict[Path, Case]:
        session.search(*session.suites)
        session.report.require_some_work()
        folder.write(session.report, session.settings.out)
        found = {}
        for finding in session.report.findings:
            if finding.fails and finding.origin == "search":
                path = session.settings.out / finding.case
                found[path], row = files.load(path), self._row(path)
                row.results[release], row.rules[release] = "fail", [finding.rule]
        return found

    @property
    def exit_status(self) -> int:
        verdicts = set(self.releases.values())
        if "fail" in verdicts:
            return EXIT_STATUS["fail"]
        return EXIT_STATUS["pass" if verdicts == {"pass"} else "inconclusive"]

    def write(self, out: Path) -> Path:
        folder.save({folder.MATRIX: self.model_dump_json(indent=2) + "\n"}, out)
        return out / folder.MATRIX

    def __str__(self) -> str:
        failing = [row for row in self.rows if row.first_bad]
        table = [["", *self.releases, "first bad", "first good", "rule"]]
        table.append([self.subject, *(_MARKS[v] for v in self.releases.values()), "", "", ""])
        for row in failing:
            rules = ", ".join(dict.fromkeys(r for rules in row.rules.values() for r in rules))
            marks = [_MARKS[result] for result in row.results.values()]
            table.append(
                [f"  {row.case}", *marks, row.first_bad or "", row.first_good or "-", rules]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        lines.append(f"{len(self.rows) - len(failing)} other cases fail on no release")
        lines += [f"{release}: {problem}" for release, problem in self.problems.items()]
        return "\n".join(lines)
