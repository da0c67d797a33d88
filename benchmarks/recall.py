"""How many of vLLM's known bugs have a case, and how many a plain run finds without the cases.

    python benchmarks/recall.py [--seconds 60 300] [--search X] [--seed 0] [--shard I/N] [--only X]

For each subject and release it runs `kvconform run --no-cases`, which is told nothing of any bug,
and scores the `report.json`. A finding counts if it breaks the rule of the bug's case in the same
function, needs what that case needs, and is gone in the first good release. While a bug is
missed, the run is made again with the next of `--seconds`.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvconform.cases import files
from kvconform.cases.signature import kind_of
from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.results.report import Finding, Report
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


class Trial:
    """The bugs of one subject and release, which share a run."""

    def __init__(self, bugs: list[Bug], supervisor: Supervisor, folder: Path) -> None:
        self._bugs, self._supervisor, self._folder = bugs, supervisor, folder
        self._subject, self._release = bugs[0].subject, bugs[0].last_bad

    def _plain_run(self, options: list[str]) -> list[Finding]:
        command = [sys.executable, "-m", "kvconform", "run", self._subject, "--no-cases"]
        command += ["--vllm", self._release, "--out", "run", *options]
        shutil.rmtree(self._folder / "run", ignore_errors=True)
        subprocess.run(command, cwd=self._folder, stdout=subprocess.DEVNULL, check=False)
        return Report.read(self._folder / "run" / "report.json").findings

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

    def _counts(self, finding: Finding, bug: Bug, failure: Finding) -> bool:
        wanted = {*failure.needs, *failure.features} - {*bug.incidental}
        return (
            _way(finding) == _way(failure)
            and wanted <= {*finding.needs, *finding.features}
            and self._is_gone(bug, finding, self._folder / "run" / finding.case)
        )

    def _times_to_find(self, failures: list[Finding | None], options: list[str]) -> Iterator[str]:
        findings = sorted(self._plain_run(options), key=lambda finding: finding.found_after_s)
        for bug, failure in zip(self._bugs, failures, strict=True):
            first = next((f for f in findings if failure and self._counts(f, bug, failure)), None)
            yield f"{first.found_after_s:.0f} s" if first else MISSED

    def rows(self, budgets: list[int], options: list[str]) -> Iterator[str]:
        failures, runs = [self._failure_of(bug) for bug in self._bugs], list[list[str]]()
        for seconds in budgets:
            if not runs or MISSED in runs[-1]:
                runs.append(list(self._times_to_find(failures, [f"--seconds={seconds}", *options])))
        for bug, failure, *times in zip(self._bugs, failures, *runs, strict=True):
            yield row(bug, failure.rule if failure else "none", *times)


def row(bug: Bug, rule: str, *times: str) -> str:
    releases = f"{bug.last_bad}, {bug.first_good or 'unfixed'}"
    case = f"`{bug.case}`" if bug.case else bug.no_case
    return (
        f"| {bug.name} | {bug.subject[5:]} | {releases} | {case} | {rule} | {' | '.join(times)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, nargs="+", default=[60, 300], help="of each run")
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
    budgets = arguments.seconds
    print(
        "| Bug | Subject | Last bad, first good | Case | Rule |", *(f"In {s} s |" for s in budgets)
    )
    print("|---" * (5 + len(budgets)) + "|")
    options = [f"--search={arguments.search}", f"--seed={arguments.seed}"]
    for bugs in list(groups.values())[index - 1 :: count]:
        with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
            trial = Trial(bugs, supervisor, Path(out))
            caseless = (row(bug, "none", MISSED) for bug in bugs)
            print(*trial.rows(budgets, options) if bugs[0].case else caseless, sep="\n", flush=True)


if __name__ == "__main__":
    main()
