"""Runs cases and searches against one subject, for the command line and for pytest alike."""

import secrets
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.process.subject_process import SubjectProcess
from kvconform.process.supervisor import ChildLost, Supervisor
from kvconform.report import folder, perfetto
from kvconform.report.findings import describe
from kvconform.results.messages import (
    BY_THE_BASE,
    ForcedRace,
    Found,
    Known,
    Message,
    Replay,
    Search,
    Standing,
    SubjectInfo,
    Tally,
)
from kvconform.results.report import CaseResult, Finding, Report, Stats
from kvconform.runner.budget import Budget, Part
from kvconform.runner.corpus_file import CorpusFile
from kvconform.verdict import baseline
from kvconform.verdict.base import Base
from kvconform.verdict.baseline_matches import BaselineMatches
from kvconform.verdict.gaps import gaps

NOT_REPRODUCED = "the simulator finds a race that this device could not be made to show"
_FORCE_RACE = "kvconform.search.forcing:force_race"
_MAX_LOSSES = 3
_REFRESH = (
    "a failure is in the same place as an entry of the baseline, which does not excuse it. If it "
    "is an old one, `kvconform baseline` refreshes the file"
)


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


def _is_corruption(finding: Finding) -> bool:
    return finding.consequence == "corruption"


def _as_known(finding: Finding) -> Known:
    standing: Standing = "fails" if finding.fails else "base"
    if finding.warning:
        standing = "warning" if finding.is_minor else "engine"
    return Known(signature=finding.signature, standing=standing)


class Session:
    """`report` grows as the work is done, so it is whole up to any interruption."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        on_finding: Callable[[Finding], None] = lambda finding: None,
        known_failures: Sequence[tuple[baseline.Entry, Case]] = (),
        debug: bool = False,
    ) -> None:
        self.settings = settings
        self.report = self._blank_report()
        self._supervisor = supervisor
        self._process = SubjectProcess(settings, supervisor, is_interactive=debug)
        self._base = Base(settings, supervisor) if settings.against else None
        self._debug = debug
        self._has_begun = False
        self._on_finding = on_finding
        self.on_progress: Callable[[Report, str], None] = lambda report, budget_left: None
        self._corpus_file = CorpusFile(settings)
        self._budget: Budget | None = None
        self._known_failures = known_failures
        self.searched_seconds = 0.0
        self._losses: Counter[str] = Counter()
        folder.make(settings.out)

    def _blank_report(self) -> Report:
        settings = self.settings
        return Report(
            subject=settings.subject_name,
            device=settings.device_name,
            seed=settings.seed,
            shards=[settings.shard],
            against=settings.against,
        )

    def take_report(self) -> Report:
        """What has been found since the last call. The same finding may then be found again."""
        report, self.report = self.report, self._blank_report()
        return report

    def _ask(self, **work: Any) -> Iterator[Message]:
        for message in self._process.ask(**work):
            if message.harness_error:
                self._mark_inconclusive(f"an error in the harness:\n{message.harness_error}")
            if message.for_the_base and self._base:
                self._process.tell(self._base.answer(*message.for_the_base))
            yield message

    @property
    def subject(self) -> SubjectInfo:
        return self._process.info

    @property
    def title(self) -> str:
        version = [f"vLLM {self.subject.vllm_version}"] if self.subject.vllm_version else []
        return ", ".join([self.subject.name, *version, self.settings.device_name])

    @cached_property
    def suites(self) -> list[str]:
        for suite in self.settings.suite:
            if suite not in self.subject.suites:
                has = ", ".join(self.subject.suites) or "none"
                raise UsageError(f"{self.subject.name} has no {suite} suite; it has: {has}")
        return [suite for suite in self.subject.suites if suite in (self.settings.suite or SUITES)]

    def call(self, function: str, argument: Any = None) -> Any:
        """Run `module:function` in the child, with this subject and device."""
        answers = [message.returned for message in self._ask(call=(function, argument))]
        if self.report.inconclusive:
            raise RuntimeError("\n".join(self.take_report().inconclusive))
        return next((answer for answer in answers if answer is not None), None)

    def shows_fault(self, control: Case) -> bool:
        """Whether a control case's faulty variant corrupts data on this device."""
        with tempfile.TemporaryDirectory() as scratch:
            variant = control.known_failures[0].subject
            device = self.settings.device_name
            changes = Settings(subject=variant, device=device, out=Path(scratch), against=None)
            session = Session(self.settings.overridden_by(changes), self._supervisor)
            session._failed_controls, session._simulator = [], None
            session.run_case(Path(scratch), control, optional=False)
        return any(map(_is_corruption, session.report.findings))

    @cached_property
    def _failed_controls(self) -> list[str]:
        """Without a race detector, a pass means something only if a planted race shows."""
        controls = {} if self.subject.detects_races else files.load_folder(files.CONTROLS)
        return [path.stem for path, case in controls.items() if not self.shows_fault(case)]

    @cached_property
    def _matches(self) -> BaselineMatches:
        return BaselineMatches(
            self._known_failures, self.subject, self.settings.subject_name, self._replay_entry
        )

    def _replay_entry(self, case: Case) -> list[Message]:
        try:
            return list(self._ask(replay=Replay(case=case.to_data())))
        except ChildLost as lost:
            return [
                Message(
                    found=lost.found, tally=Tally(inconclusive=set() if lost.found else {str(lost)})
                )
            ]

    def _begin(self, *suites: str) -> None:
        """What must be known before the first job, since none of it can wait until mid-job."""
        subject, excuses = self.subject, self._matches
        described = self._blank_report()
        described.vllm, described.device_details = subject.vllm_version, subject.device
        described.loaded, described.notes = subject.loaded, [*subject.notes, *excuses.notes]
        described.fixed, described.changed = excuses.fixed, list(excuses.changed)
        described.suites = [suite for suite in suites if suite in subject.suites]
        described.notes += self._base.check(subject) if self._base else []
        self.report.absorb(described)
        for name in self._failed_controls:
            self._mark_inconclusive(
                f"the faulty variant of the control {name} did not fail on this device"
            )
        if not self._has_begun:
            self._has_begun = True
            for case in excuses.changed.values():  # even if no regression case is to run
                self._replay(case)

    def _mark_inconclusive(self, reason: str) -> None:
        if reason not in self.report.inconclusive:
            self.report.inconclusive.append(reason)

    def _cannot_run(self, suite: str) -> str | None:
        if self.subject.out_of_reach and SUITES[suite].drives == "engine":
            self._mark_inconclusive(self.subject.out_of_reach)
            self.report.absorb(Report(logged_errors=self.subject.logged_errors))
            return "the subject cannot be run here"
        if self._losses[suite] >= _MAX_LOSSES:
            return "the subject hung or died earlier in this suite"
        return None

    def run_case(self, path: Path, case: Case, optional: bool, reduce: bool = False) -> CaseResult:
        """An `optional` case is skipped if it does not fit the subject, not held against it."""
        result = CaseResult(file=str(path), verdict="skipped")
        if optional and (reason := self._cannot_run(case.suite)):
            result.reason = reason
        else:
            tally, findings = self._replay(case, reduce)
            if not (tally.refusals or tally.inconclusive or any(map(_is_corruption, findings))):
                findings += self._force_race(path, case, tally)
            misfits = [
                *(f"the subject did not start: {r}" for r in tally.refusals),
                *tally.unapplied,
            ]
            if any(not finding.warning for finding in findings):
                result.verdict = "fail"
                result.baselined = not any(finding.fails for finding in findings)
                misfits = [f"it breaks {f.rule}" for f in findings if not f.warning]
            elif tally.inconclusive or (misfits and not optional):
                result.verdict = "inconclusive"
                for misfit in misfits:
                    self._mark_inconclusive(f"{path}: {misfit}")
            elif not misfits:
                result.verdict = "pass"
            result.reason = "; ".join([*sorted(tally.inconclusive), *misfits])
        self.report.cases.append(result)
        self.on_progress(self.report, "")
        return result

    def _force_race(self, path: Path, case: Case, tally: Tally) -> list[Finding]:
        """A real device passes a case that has a race, unless holds bring about the bad order.
        So the simulator looks for one, and the case is run again with the holds that it derives."""
        if not self._simulator:
            return []
        try:
            messages = list(self._simulator.ask(call=(_FORCE_RACE, case.to_data())))
        except (UsageError, ChildLost) as error:
            cause = str(error).partition("\n")[0]
            self.report.notes.append(f"cases ran only as written; on the simulator, {cause}")
            self._simulator = None
            return []
        tally.inconclusive.update(m.harness_error for m in messages if m.harness_error)
        for race in (ForcedRace(**m.returned) for m in messages if m.returned):
            for held in race.cases:
                findings = self._replay(Case(**held))[1]
                if any(map(_is_corruption, findings)):
                    return findings
            tally.inconclusive.add(f"{NOT_REPRODUCED} ({race.rule})")
        for reason in sorted(tally.inconclusive):
            self._mark_inconclusive(f"{path}: {reason}")
        return []

    @cached_property
    def _simulator(self) -> SubjectProcess | None:
        if self.subject.detects_races:
            return None
        simulated = Settings(device=self.settings.simulator_name)
        return SubjectProcess(self.settings.overridden_by(simulated), self._supervisor)

    def search(self, *suites: str, worker: tuple[int, int] = (1, 1)) -> Counter[str]:
        """As the I-th of N workers."""
        self._begin(*suites)
        budget = self._budget = Budget(self.settings, self.suites, suites, worker)
        tallies = {suite: Tally() for suite in suites}
        campaign, begun = secrets.token_hex(4), set[Part]()
        for part, seconds, examples in budget.turns():
            reported = [f for f in self.report.findings if f.preexisting or not f.baselined]
            if self._cannot_run(part.suite):
                budget.drop(part.suite)
                continue
            losses = self._losses.total()
            origin = (self.settings.seed, self.settings.shard[0], worker[0], part.suite, losses)
            resumes = part.strategy == "walker" and part not in begun
            job = Search(
                campaign=campaign,
                suite=part.suite,
                strategy=part.strategy,
                seed=zlib.crc32(repr(origin).encode()),
                seconds=seconds,
                examples=examples,
                seconds_in_all=budget.seconds if seconds else None,
                examples_in_all=self.settings.examples,
                known=[*map(_as_known, reported), *self._matches.known],
                strict=self.settings.strict,
                has_base=self._base is not None,
                kept=self._corpus_file.read(part.suite) if resumes else [],
            )
            tally, _ = self._run(part.suite, None, self._ask(search=job), part)
            tallies[part.suite].add(tally)
            begun.add(part)
            if self._losses.total() > losses:  # the next child starts afresh
                begun.clear()
                budget.spend(part, 0, 1)
            elif not tally.stats["examples"]:
                budget.drop(part.suite)
        self._budget = None
        self.report.absorb(gaps(tallies, self.subject))
        return sum((tally.stats for tally in tallies.values()), Counter[str]())

    def run_all(self, cases: Mapping[Path, Case]) -> None:
        for path, case in cases.items():
            if case.suite in self.suites:
                self.run_case(path, case, optional=path.is_relative_to(files.BUNDLED))
        self.search(*self.suites)
        self.report.require_some_work()

    def _replay(self, case: Case, reduce: bool = False) -> tuple[Tally, list[Finding]]:
        self._begin(case.suite)
        warnings = [f.signature.place for f in self.report.findings if f.warning and f.is_minor]
        job = Replay(case=case.to_data(), reduce=reduce, debug=self._debug, known_warnings=warnings)
        messages = self._matches.replays.get(case.content) or self._ask(replay=job)
        return self._run(case.suite, None if reduce else case, messages)

    def _run(
        self, suite: str, case: Case | None, messages: Iterable[Message], part: Part | None = None
    ) -> tuple[Tally, list[Finding]]:
        tally, findings, unreduced = Tally(), [], None
        try:
            for message in messages:
                if not message.for_the_base:
                    unreduced = message.reducing
                if message.tally:
                    tally.add(message.tally)
                    self._count(message.tally, part)
                if message.kept:
                    self._corpus_file.add(suite, message.kept)
                if message.found:
                    findings.append(self._record(message.found, case))
        except ChildLost as lost:
            if lost.found:
                findings.append(self._record(lost.found, case, is_lost=True))
                self._count(Tally(violations=Counter([lost.found.violation.rule])), None)
            else:
                tally.inconclusive.add(str(lost))
                self._mark_inconclusive(str(lost))
            self._note_loss(suite, lost)
        finally:
            if unreduced:
                self._record(unreduced.model_copy(update={"is_reduced": False}), case)
        return tally, findings

    def _note_loss(self, suite: str, lost: ChildLost) -> None:
        """Each further try costs another import, and after a hang another wait as well."""
        died = lost.found and lost.found.violation.consequence == "crash"
        self._losses[suite] += 1 if died else _MAX_LOSSES
        if self._losses[suite] >= _MAX_LOSSES:
            cause = str(lost).partition("\n")[0]
            # A known hang is suppressed, but what it kept from running has not passed.
            has_failed = self.report.verdict == "fail"
            (self.report.notes if has_failed else self.report.inconclusive).append(
                f"{suite}: the rest was left out, because {cause}"
            )

    def _count(self, tally: Tally, part: Part | None) -> None:
        self.searched_seconds += tally.seconds
        news = Report(
            stats=Stats(
                **tally.stats, search_cpu_s=tally.cpu_seconds, reducing_s=tally.triage_seconds
            ),
            rules={
                rule: "broken" if rule in tally.violations else "held"
                for rule in (*tally.exercised, *tally.violations)
            },
            reach=tally.reached,
            violations=tally.violations,
            suppressed=tally.suppressed,
            exemptions=tally.exemptions,
            logged_errors=list(tally.logged_errors),
            inconclusive=sorted(tally.inconclusive),
            notes=[f"thread {name} ran on after shutdown" for name in sorted(tally.threads_left)],
        )
        self.report.absorb(news)
        if self._budget and part:
            self._budget.spend(part, tally.seconds, tally.stats["examples"])
            self.on_progress(self.report, str(self._budget))

    def _suppress(
        self, finding: Finding, found: Found, replayed: Case | None, is_lost: bool
    ) -> None:
        """The search has tested the excuses of what it finds, unless that ended the child."""
        entry = self._matches.of_case(replayed, found) if replayed else None
        entry = entry or (self._matches.of_lost_child(found) if is_lost and not replayed else None)
        finding.preexisting = found.is_preexisting
        if entry:
            finding.link = entry.link
            self.report.suppressed[entry.case] += 1
        elif self._base and (replayed or is_lost):
            case = replayed.to_data() if replayed else found.case
            finding.preexisting = self._base.answer(case, found.violation) == "alike"
            self.report.suppressed.update([BY_THE_BASE] * finding.preexisting)
        finding.baselined = finding.preexisting or entry is not None
        if finding.fails and self._matches.has_one_near(found):
            self.report.absorb(Report(notes=[_REFRESH]))

    def _record(self, found: Found, replayed: Case | None, is_lost: bool = False) -> Finding:
        after = self.searched_seconds
        finding, case = describe(found, replayed, after, self.settings, self.subject, self.title)
        if not finding.warning:
            self._suppress(finding, found, replayed, is_lost)
        if not any(other.makes_needless(finding) for other in self.report.findings):
            (self.settings.out / finding.case).write_text(files.dumps(case), encoding="utf-8")
            if finding.trace and found.timeline:
                (self.settings.out / finding.trace).write_text(perfetto.dumps(found.timeline))
            self.report.findings.append(finding)
            self.report.rules[finding.rule] = "broken"
            self._on_finding(finding)
        return finding
