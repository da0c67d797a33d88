"""How many of vLLM's known bugs have a case, and how many the search finds unaided.

    python benchmarks/recall.py [--seconds 300] [--shard I/N] [--only TEXT] > recall.md

The search is the ordinary one, and is told nothing of a bug. A finding counts if it is in the same
place as the failure of the bug's case, has that case's features, and is gone in the first good
release. Findings in other places are not reduced, which saves time and changes no example.
"""

import argparse
import contextlib
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases import files
from kvconform.process.supervisor import Supervisor
from kvconform.report.model import Finding
from kvconform.session import Session
from kvconform.settings import Settings

# In rounds, so that every suite has an early turn and a lucky search can stop.
ROUND_SECONDS = 30
Place = tuple[str, str, str]


@dataclass
class Bug:
    name: str
    subject: str
    last_bad: str
    first_good: str | None = None
    case: str | None = None
    no_case: str = ""

    @property
    def path(self) -> Path:
        return next(files.BUNDLED.rglob(f"{self.case}.yaml"))


def place_of(finding: Finding) -> Place:
    return finding.rule, finding.where, finding.detail


class Trial:
    """The bugs of one subject and release, which share a search."""

    def __init__(self, bugs: list[Bug], supervisor: Supervisor, out: Path) -> None:
        self._bugs, self._supervisor, self._out = bugs, supervisor, out

    def _session(self, release: str) -> Session:
        settings = Settings(subject=self._bugs[0].subject, vllm=release, out=self._out)
        return Session(settings, self._supervisor)

    def _replay(self, path: Path, release: str) -> list[Finding]:
        session = self._session(release)
        session.run_case(path, files.load(path), optional=False)
        return session.report.findings

    def _is_gone(self, bug: Bug, path: Path, place: Place) -> bool:
        return not bug.first_good or place not in map(place_of, self._replay(path, bug.first_good))

    def _failure_of(self, bug: Bug) -> Finding | None:
        rules = {f.rule for f in files.load(bug.path).known_failures if f.subject == bug.subject}
        found = (f for f in self._replay(bug.path, bug.last_bad) if f.rule in rules)
        return next((f for f in found if self._is_gone(bug, bug.path, place_of(f))), None)

    def _is_the_bug(self, finding: Finding, bug: Bug, failure: Finding) -> bool:
        alike = place_of(finding) == place_of(failure)
        alike &= {*failure.features, *failure.needs} <= {*finding.features, *finding.needs}
        return alike and self._is_gone(bug, self._out / finding.case, place_of(failure))

    def rows(self, seconds: int) -> Iterator[str]:
        failures = {bug.name: self._failure_of(bug) for bug in self._bugs}
        wanted = [(bug, failure) for bug in self._bugs if (failure := failures[bug.name])]
        session, found_after = self._session(self._bugs[0].last_bad), {}
        for seed in range(seconds // ROUND_SECONDS):
            if not (missing := [pair for pair in wanted if pair[0].name not in found_after]):
                break
            session.settings = session.settings.model_copy(
                update={"seed": seed, "seconds": ROUND_SECONDS}
            )
            earlier = len(session.report.findings)
            for suite in session.suites:
                session.search(suite, [place_of(failure) for _, failure in missing])
            for finding in session.report.findings[earlier:]:
                for bug, failure in missing:
                    if bug.name not in found_after and self._is_the_bug(finding, bug, failure):
                        found_after[bug.name] = f"{finding.found_after_s:.0f} s"
        for bug in self._bugs:
            failure = failures[bug.name]
            yield row(bug, failure.rule if failure else "none", found_after.get(bug.name, "no"))


def row(bug: Bug, rule: str, found: str) -> str:
    releases = f"{bug.last_bad}, {bug.first_good or 'unfixed'}"
    case = f"`{bug.case}`" if bug.case else bug.no_case
    return f"| {bug.name} | {bug.subject[5:]} | {releases} | {case} | {rule} | {found} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="for each subject and release")
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--only", default="", help="the bugs with this text in their entry")
    arguments = parser.parse_args()
    entries = tomllib.loads(Path(__file__).with_name("known_bugs.toml").read_text())["bug"]
    groups = defaultdict(list)
    for bug in (Bug(**entry) for entry in entries if arguments.only in str(entry)):
        groups[bug.subject, bug.last_bad, bool(bug.case)].append(bug)
    index, count = Settings(shard=arguments.shard).shard
    print("| Bug | Subject | Last bad, first good | Case | Rule | Found by search after |")
    print("|---|---|---|---|---|---|")
    for bugs in list(groups.values())[index - 1 :: count]:
        with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
            trial = Trial(bugs, supervisor, Path(out))
            rows = (
                trial.rows(arguments.seconds)
                if bugs[0].case
                else [row(b, "none", "no") for b in bugs]
            )
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
