"""How many of vLLM's known bugs have a case, and how many the search finds unaided.

    python benchmarks/recall.py [--seconds 300] [--search both] [--seed 0] [--shard I/N] [--only X]

The search is the ordinary one, and is told nothing of a bug. A finding counts if it is in the same
place as the failure of the bug's case, needs what that case needs, and is gone in the first good
release. Other findings are not reduced, which saves time and changes no example.
"""

import argparse
import contextlib
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases import files
from kvconform.process.supervisor import Supervisor
from kvconform.report.model import Finding
from kvconform.session import Session
from kvconform.settings import Settings
from kvconform.signature import Signature


@dataclass
class Bug:
    name: str
    subject: str
    last_bad: str
    first_good: str | None = None
    case: str | None = None
    no_case: str = ""
    incidental: Sequence[str] = ()
    """What the case uses to be short, and the bug does not need."""

    @property
    def path(self) -> Path:
        return next(files.BUNDLED.rglob(f"{self.case}.yaml"))

    def goal(self, failure: Finding) -> Signature:
        needs, features = (
            {*names} - {*self.incidental} for names in (failure.needs, failure.features)
        )
        return Signature(place=failure.signature.place, needs=needs, features=features)


class Trial:
    """The bugs of one subject and release, which share a search."""

    def __init__(self, bugs: list[Bug], supervisor: Supervisor, settings: Settings) -> None:
        self._bugs, self._supervisor, self._settings = bugs, supervisor, settings

    def _session(self, release: str) -> Session:
        changes = Settings(subject=self._bugs[0].subject, vllm=release)
        return Session(self._settings.overridden_by(changes), self._supervisor)

    def _replay(self, path: Path, release: str) -> list[Finding]:
        session = self._session(release)
        session.run_case(path, files.load(path), optional=False)
        return session.report.findings

    def _is_gone(self, bug: Bug, finding: Finding) -> bool:
        path = self._settings.out / finding.case
        later = self._replay(path, bug.first_good) if bug.first_good else []
        return finding.signature.place not in [other.signature.place for other in later]

    def _failure_of(self, bug: Bug) -> Finding | None:
        rules = {f.rule for f in files.load(bug.path).known_failures if f.subject == bug.subject}
        found = (f for f in self._replay(bug.path, bug.last_bad) if f.rule in rules)
        return next((finding for finding in found if self._is_gone(bug, finding)), None)

    def _times_to_find(self, goals: dict[str, Signature]) -> dict[str, float]:
        """A goal can also be met by another bug, and then the search goes on from a new seed."""
        session, times, spent = self._session(self._bugs[0].last_bad), {}, 0.0
        while spent < self._settings.seconds - 1 and times.keys() < goals.keys():
            again = Settings(seed=session.settings.seed + 1, seconds=self._settings.seconds - spent)
            if spent:
                session.settings = session.settings.overridden_by(again)
            session.search(*session.suites, goals=[g for n, g in goals.items() if n not in times])
            spent = session.searched_seconds
            for finding in session.take_report().findings:
                for bug in (b for b in self._bugs if b.name in goals.keys() - times.keys()):
                    if goals[bug.name].is_met_by(finding.signature) and self._is_gone(bug, finding):
                        times[bug.name] = finding.found_after_s
        return times

    def rows(self) -> Iterator[str]:
        failures = ((bug, self._failure_of(bug)) for bug in self._bugs)
        goals = {bug.name: bug.goal(failure) for bug, failure in failures if failure}
        times = self._times_to_find(goals)
        for bug in self._bugs:
            rule = goals[bug.name].place[0] if bug.name in goals else "none"
            yield row(bug, rule, f"{times[bug.name]:.0f} s" if bug.name in times else "no")


def row(bug: Bug, rule: str, found: str) -> str:
    releases = f"{bug.last_bad}, {bug.first_good or 'unfixed'}"
    case = f"`{bug.case}`" if bug.case else bug.no_case
    return f"| {bug.name} | {bug.subject[5:]} | {releases} | {case} | {rule} | {found} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="for each subject and release")
    parser.add_argument("--search", default="both")
    parser.add_argument("--seed", default=0)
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
    search = {key: getattr(arguments, key) for key in ("seconds", "search", "seed")}
    for bugs in list(groups.values())[index - 1 :: count]:
        with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
            trial = Trial(bugs, supervisor, Settings(out=Path(out), **search))
            rows = trial.rows() if bugs[0].case else [row(bug, "none", "no") for bug in bugs]
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
