"""Runs cases and searches against one subject, for the command line and for pytest alike."""

import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.results.messages import Call, Search, SubjectInfo, Tally, returned_in
from kvconform.results.report import CaseResult, Finding, Report
from kvconform.runner.advisory import Advisory
from kvconform.runner.budget import Budget, Part
from kvconform.runner.corpus_file import CorpusFile
from kvconform.runner.forced_races import RaceForcer
from kvconform.verdict.collector import Collected, Collector
from kvconform.verdict.controls import Controls
from kvconform.verdict.gaps import gaps

STOPPED_EARLY = "--exitfirst stopped the run at its first failure"


def regression_cases(settings: Settings) -> dict[Path, Case]:
    """The bundled cases and the user's own, for the chosen suites and this shard."""
    if settings.no_cases:
        return {}
    if "cases" in settings.model_fields_set and not settings.cases.is_dir():
        raise UsageError(f"{settings.cases}: there is no such folder of cases")
    cases = files.load_folder(files.BUNDLED) | files.load_folder(settings.cases)
    chosen = [item for item in cases.items() if item[1].suite in (settings.suite or SUITES)]
    index, count = settings.shard
    return dict(chosen[index - 1 :: count])


class Session:
    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        on_finding: Callable[[Finding], None] = lambda finding: None,
        known_failures: Sequence[tuple[Entry, Case]] = (),
        debug: bool = False,
    ) -> None:
        self.on_progress: Callable[[Report, str], None] = lambda report, budget_left: None
        self._collector = Collector(settings, supervisor, on_finding, known_failures, debug)
        self.settings = settings = self._collector.settings
        self.controls = Controls(self._collector)
        self._race_forcer = RaceForcer(self._collector)
        self._corpus_file = CorpusFile(settings)

    @property
    def report(self) -> Report:
        return self._collector.report

    def take_report(self) -> Report:
        return self._collector.take_report()

    @property
    def subject(self) -> SubjectInfo:
        return self._collector.subject

    @property
    def title(self) -> str:
        return self._collector.title

    @cached_property
    def suites(self) -> list[str]:
        self._collector.require(self.settings.suite)
        return [suite for suite in self.subject.suites if suite in (self.settings.suite or SUITES)]

    def call(self, function: str, argument: Any = None) -> Any:
        """Run `module:function` in the child, with this subject and device."""
        answer = returned_in(self._collector.ask(Call(function=function, argument=argument)))
        if self.report.inconclusive:
            raise RuntimeError("\n".join(self.take_report().inconclusive))
        return answer

    def prove(self) -> list[str]:
        """Run every round trip, and return the features that passed."""
        return self._collector.prove(*self.suites)

    def replay_what_probing_saw(self) -> None:
        self._collector.replay_what_probing_saw()

    def _has_stopped(self) -> bool:
        if self._collector.must_stop:
            self.report.mark_inconclusive(STOPPED_EARLY)
        return self._collector.must_stop

    def run_all(self, cases: Mapping[Path, Case]) -> None:
        for path, case in cases.items():
            if case.suite in self.suites and not self._collector.must_stop:
                self.run_case(path, case, optional=path.is_relative_to(files.BUNDLED))
        if not self._has_stopped():
            self.search(*self.suites)
        self.report.may_apply += self._advisory.may_apply(self.report)
        self.report.require_some_work()

    @cached_property
    def _advisory(self) -> Advisory:
        return Advisory(self.settings, self.subject)

    def run_case(self, path: Path, case: Case, optional: bool, reduce: bool = False) -> CaseResult:
        """Replays a saved case. An `optional` case is skipped if it does not fit the subject."""
        result = CaseResult(file=str(path), verdict="skipped")
        reason = self._collector.why_not_run(case.suite) if optional else None
        if optional and (reason := reason or self._advisory.why_not_run(path, case)):
            result.reason = reason
        else:
            self.controls.check()
            for form in self._advisory.forms_of(case) if optional else [case]:
                replayed = self._collector.replay(form, reduce)
                if any(not finding.is_minor for finding in replayed.findings):
                    break
            case, tally, findings = form, replayed.tally, replayed.findings
            if not (tally.refusals or tally.inconclusive or any(f.is_corruption for f in findings)):
                findings += self._race_forcer.force(path, case, tally)
            misfits = [
                *(f"the subject does not take the case's set-up: {r}" for r in tally.refusals),
                *tally.unapplied,
            ]
            if any(not finding.warning for finding in findings):
                result.verdict = "fail"
                result.baselined = not any(finding.fails for finding in findings)
                misfits = [f"it breaks {f.rule}" for f in findings if not f.warning]
            elif tally.inconclusive or (misfits and not optional):
                result.verdict = "inconclusive"
                for misfit in misfits:
                    self._collector.mark_inconclusive(f"{path}: {misfit}")
            elif not misfits:
                result.verdict = "pass"
                if broken := sorted(tally.comparison.failed_only_on_base):
                    result.fails_on_base = broken
                    self.report.fixed.append(files.name_of(path))
            result.reason = "; ".join([*sorted(tally.inconclusive), *misfits])
        self.report.cases.append(result)
        self.on_progress(self.report, "")
        return result

    def search(self, *suites: str, worker: tuple[int, int] = (1, 1)) -> Counter[str]:
        """Searches the suites, as worker I of N, and returns the statistics."""
        collector, settings = self._collector, self.settings
        collector.begin(*suites)
        self.controls.check()
        if any(SUITES[suite].drives == "engine" for suite in suites):
            collector.replay_what_probing_saw()
        budget = Budget(settings, self.suites, suites, worker)
        tallies = {suite: Tally() for suite in suites}
        campaign, turns = secrets.token_hex(4), Counter[Part]()
        for part, seconds, examples in budget.turns():
            if self._has_stopped():
                break
            if collector.why_not_run(part.suite):
                budget.drop(part.suite)
                continue
            if not turns:  # so that no suite's examples are drawn with a feature that is lost
                collector.prove(*suites)
            losses = collector.losses.total()
            origin = (settings.seed, settings.shard[0], worker[0], part.suite, losses)
            resumes = part.method == "walker" and not turns[part]
            job = Search(
                campaign=campaign,
                suite=part.suite,
                method=part.method,
                seed=zlib.crc32(repr(origin).encode()),
                seconds=seconds,
                examples=examples,
                seconds_in_all=budget.seconds if seconds else None,
                examples_in_all=settings.examples,
                known=collector.known,
                strict=settings.strict,
                exits_first=settings.exitfirst,
                kept=self._corpus_file.read(part.suite) if resumes else [],
            )
            turn = Collected(
                part.suite,
                on_tally=partial(self._spend, budget, part),
                on_corpus_entry=partial(self._corpus_file.add, part.suite),
            )
            self._take_turn(job, turn, turns[part])
            tallies[part.suite].add(turn.tally)
            turns[part] += 1
            if turn.is_lost:  # the next child starts afresh
                turns.clear()
                budget.spend(part, 0, 1)
            elif not turn.tally.stats["examples"]:
                budget.drop(part.suite)
        if not collector.must_stop:
            self.report.add_gaps(gaps(tallies, collector.on_engines, self.subject))
        return sum((tally.stats for tally in tallies.values()), Counter[str]())

    def _take_turn(self, job: Search, turn: Collected, earlier_turns: int) -> None:
        if job.method == "machine":
            from kvconform.stateful.search import take_turn  # a replay is spared Hypothesis

            take_turn(self._collector, job, turn, earlier_turns)
            return
        sizes = self._collector.block_sizes if SUITES[job.suite].drives == "engine" else [None]
        for index, size in enumerate(sizes):
            seconds = job.seconds and job.seconds / len(sizes)
            examples = job.examples and len(range(index, job.examples, len(sizes)))
            share = {"seconds": seconds, "examples": examples, "known": self._collector.known}
            if examples != 0 or not index:
                part = job.model_copy(update=share | ({"kept": []} if index else {}))
                self._collector.collect(self._collector.ask(part, size), turn)

    def _spend(self, budget: Budget, part: Part, tally: Tally) -> None:
        budget.spend(part, tally.seconds, tally.stats["examples"])
        self.on_progress(self.report, str(budget))
