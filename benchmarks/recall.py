"""How many of vLLM's known bugs a search finds without their cases.

    python benchmarks/recall.py [--seconds 60] [--seeds 1 2 3] [--workers 2] [--search X] [--only X]

For each subject and release it runs the search of `kvconform run --no-cases -n WORKERS`, which is
told nothing of any bug. A finding counts if it breaks the rule of the bug's case in the same
function, needs what that case needs, and is gone in the first good release. A search is stopped
once it has a finding for each bug.
"""

import argparse
import contextlib
import re
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases import files
from kvconform.cases.signature import kind_of
from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.results.report import Finding
from kvconform.runner.session import Session

MISSED = "missed"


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


def _way(finding: Finding) -> tuple[str, str, str]:
    return finding.rule, finding.where, kind_of(finding.detail)


class _AllFound(Exception):
    pass


class Trial:
    """The bugs of one subject and release, which share a search."""

    def __init__(self, bugs: list[Bug], supervisor: Supervisor, folder: Path) -> None:
        self._bugs, self._supervisor, self._folder = bugs, supervisor, folder
        self._subject, self._release = bugs[0].subject, bugs[0].last_bad
        self._failures = [self._failure_of(bug) for bug in bugs]

    def _replay(self, path: Path, release: str) -> list[Finding]:
        settings = Settings(subject=self._subject, vllm=release, out=self._folder / "replay")
        session = Session(settings, self._supervisor)
        session.run_case(path, files.load(path), optional=False)
        return session.report.findings

    def _is_gone(self, bug: Bug, finding: Finding, path: Path) -> bool:
        later = self._replay(path, bug.first_good) if bug.first_good else []
        return _way(finding) not in map(_way, later)

    def _failure_of(self, bug: Bug) -> Finding | None:
        rules = {f.rule for f in files.load(bug.path).known_failures if f.subject == bug.subject}
        found = (f for f in self._replay(bug.path, bug.last_bad) if f.rule in rules)
        return next((finding for finding in found if self._is_gone(bug, finding, bug.path)), None)

    def _times_to_find(self, options: dict, workers: int) -> list[str]:
        out, times = self._folder / "run", [MISSED] * len(self._bugs)
        settings = Settings(subject=self._subject, vllm=self._release, out=out, **options)
        scorer = ThreadPoolExecutor(1)  # the replays share one child for each release

        def score(finding: Finding) -> None:
            for n, (bug, failure) in enumerate(zip(self._bugs, self._failures, strict=True)):
                if times[n] != MISSED or not failure or _way(finding) != _way(failure):
                    continue
                wanted = {*failure.needs, *failure.features} - {*bug.incidental}
                has_them = wanted <= {*finding.needs, *finding.features}
                if has_them and self._is_gone(bug, finding, out / finding.case):
                    times[n] = f"{finding.found_after_s:.0f} s"

        def stop_if_done(*progress: object) -> None:
            if MISSED not in times:
                raise _AllFound

        def search(worker: int) -> None:
            with contextlib.closing(Supervisor()) as supervisor, contextlib.suppress(_AllFound):
                session = Session(settings, supervisor, lambda f: scorer.submit(score, f).result())
                session.on_progress = stop_if_done
                session.search(*session.suites, worker=(worker, workers))

        with scorer, ThreadPoolExecutor(workers) as pool:
            list(pool.map(search, range(1, workers + 1)))
        return times

    def rows(self, seeds: list[int], workers: int, **options: object) -> Iterator[list[str]]:
        runs = [self._times_to_find(options | {"seed": seed}, workers) for seed in seeds]
        for bug, *times in zip(self._bugs, *runs, strict=True):
            releases = f"{bug.last_bad}, {bug.first_good or 'unfixed'}"
            yield [bug.name, bug.subject[5:], releases, f"`{bug.case}`", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--search", default="both")
    parser.add_argument("--only", default="", help="a pattern for the entries of the bugs")
    options = vars(parser.parse_args())
    only, groups, found = options.pop("only"), defaultdict(list), Counter()
    entries = tomllib.loads(Path(__file__).with_name("known_bugs.toml").read_text())["bug"]
    bugs = [Bug(**entry) for entry in entries if re.search(only, str(entry))]
    for bug in (bug for bug in bugs if bug.case):
        groups[bug.subject, bug.last_bad].append(bug)
    seeds = options["seeds"]
    print("| Bug | Subject | Last bad, first good | Case |", *(f"Seed {n} |" for n in seeds))
    print("|---" * (4 + len(seeds)) + "|")
    for group in groups.values():
        with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
            for row in Trial(group, supervisor, Path(out)).rows(**options):
                found.update(n for n, time in zip(seeds, row[4:], strict=True) if time != MISSED)
                print(f"| {' | '.join(row)} |", flush=True)
    print(f"Of {len(bugs)} bugs, a mean of {found.total() / len(seeds):.1f}: {dict(found)}")


if __name__ == "__main__":
    main()
