"""Sends jobs to one subject's child, and makes a report of what comes back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.coverage.aim import Aim, Target
from kvconform.process.subject_process import SubjectProcess, with_the_lines_read
from kvconform.process.supervisor import ChildLost, Supervisor
from kvconform.report import folder, perfetto
from kvconform.report.findings import describe
from kvconform.results.messages import (
    CorpusEntry,
    Found,
    HarnessError,
    Known,
    Message,
    NewCoverage,
    Prove,
    QuestionForBase,
    Reducing,
    Replay,
    Returned,
    SubjectInfo,
    Tally,
    View,
    Work,
)
from kvconform.results.report import (
    NOT_EXERCISED,
    Finding,
    Report,
    Stats,
    left_out,
    unexcused,
    unseen,
)
from kvconform.results.standing import Policy
from kvconform.verdict.base import Base
from kvconform.verdict.baseline_matches import BaselineMatches

_MAX_LOSSES = 3
_REFRESH = (
    "a failure is in the same function as a baseline entry, but the entry does not cover it. If "
    "the bug is an old one, `kvconform baseline` refreshes the file"
)


@dataclass
class Collected:
    """What one job has brought so far."""

    suite: str
    replayed: Case | None = None
    on_tally: Callable[[Tally], None] = lambda tally: None
    on_corpus_entry: Callable[[CorpusEntry], None] = lambda entry: None
    tally: Tally = field(default_factory=Tally)
    findings: list[Finding] = field(default_factory=list)
    returned: Any = None
    is_lost: bool = False
    """Whether the child died or hung."""


class Collector:
    """`report` grows as the work is done, so it is whole up to any interruption."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        on_finding: Callable[[Finding], None] = lambda finding: None,
        known_failures: Sequence[tuple[Entry, Case]] = (),
        debug: bool = False,
    ) -> None:
        folder.make(settings.out)
        settings = with_the_lines_read(settings, supervisor)
        self.settings, self.supervisor = settings, supervisor
        self.report = self._blank_report()
        self.losses: Counter[str] = Counter()
        """Of the child, in each suite."""
        self._process = SubjectProcess(settings, supervisor, is_interactive=debug)
        self._base = Base(settings, supervisor) if settings.against else None
        self._on_finding, self._known_failures, self._debug = on_finding, known_failures, debug
        self.on_engines = Tally()
        """All that has run in the suites that drive an engine."""
        self.must_stop = False
        """With `--exitfirst`, once a finding has failed the run."""
        self._targets = tuple(Target.read(given, Path.cwd()) for given in settings.target)
        self._has_begun = False
        self._replayed_probes: set[str] = set()
        self._searched_seconds = 0.0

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

    def mark_inconclusive(self, reason: str) -> None:
        self.report.mark_inconclusive(reason)

    @property
    def subject(self) -> SubjectInfo:
        return self._process.info

    @property
    def title(self) -> str:
        version = [f"vLLM {self.subject.vllm_version}"] if self.subject.vllm_version else []
        return ", ".join([self.subject.name, *version, self.settings.device_name])

    def require(self, suites: Iterable[str]) -> None:
        for suite in (suite for suite in suites if suite not in self.subject.suites):
            has = ", ".join(self.subject.suites) or "none"
            raise UsageError(f"{self.subject.name} has no {suite} suite; it has: {has}")

    def why_not_run(self, suite: str) -> str | None:
        if self.subject.out_of_reach and SUITES[suite].drives == "engine":
            self.mark_inconclusive(self.subject.out_of_reach)
            self.report.absorb(Report(logged_errors=self.subject.logged_errors))
            return "the subject cannot be run here"
        if self.losses[suite] >= _MAX_LOSSES:
            return "the subject hung or died earlier in this suite"
        return None

    @cached_property
    def block_sizes(self) -> list[int | None]:
        """None for the first process, and then each block size that works in a process of its
        own."""
        sizes: list[int | None] = [None]
        for size in self.subject.other_block_sizes:
            other = self._process.for_block_size(size).info
            if other.out_of_reach:
                reason = f"block size {size} was left out: {other.out_of_reach}"
                self.report.add_gaps(left_out(reason) if other.refused else unexcused(reason))
            else:
                sizes.append(size)
        return sizes

    @property
    def known(self) -> list[Known]:
        """What a search need not report again."""
        reported = (f for f in self.report.findings if f.standing != "baseline")
        return [
            *(Known(signature=f.signature, standing=f.standing) for f in reported),
            *self._matches.known,
        ]

    def ask(self, work: Work, block_size: int | None = None) -> Iterator[Message]:
        aim = Aim(tuple(self._base.import_roots if self._base else ()), self._targets)
        for message in self._process.ask(work, aim, block_size):
            match message:
                case HarnessError(text=text):  # as a tally, so that its case does not pass
                    self.mark_inconclusive(reason := f"an error in the harness:\n{text}")
                    yield Tally(inconclusive={reason})
                case QuestionForBase(case=case, violation=violation) if self._base:
                    self.tell(self._base.answer(case, violation).model_dump_json())
                    self.report.add_gaps(unexcused(*self._base.problems))
                case _:
                    yield message

    def tell(self, text: str) -> None:
        self._process.tell(text)

    @cached_property
    def _matches(self) -> BaselineMatches:
        return BaselineMatches(
            self._known_failures, self.subject, self.settings.subject_name, self._replay_entry
        )

    def _replay_entry(self, case: Case, entries: list[Entry]) -> list[Message]:
        try:
            job = Replay(case=case.to_data(), strict=self.settings.strict, entries=entries)
            return list(self.ask(job))
        except ChildLost as lost:
            if not lost.found:
                return [Tally(inconclusive={str(lost)})]
            return list(self._decided(lost.found, entries, case))

    def begin(self, *suites: str) -> None:
        """Describes the subject, the base and the baseline, before any job is sent."""
        subject, matches = self.subject, self._matches
        described = self._blank_report()
        described.vllm, described.device_details = subject.vllm_version, subject.device
        described.loaded, described.notes = subject.loaded, [*matches.notes, *subject.problems]
        described.add_gaps([*left_out(*subject.notes), *unexcused(*subject.unmodelled)])
        described.fixed, described.changed = matches.fixed, list(matches.changed)
        described.suites = [suite for suite in suites if suite in subject.suites]
        described.absorb(self._base.check(subject) if self._base else Report())
        described.rules = dict.fromkeys(subject.checks, NOT_EXERCISED)
        self.report.absorb(described)
        if not self._has_begun:
            self._has_begun = True
            for case in matches.changed.values():  # even if no regression case is to run
                self.replay(case)
            # The search leaves these out, so it would not show that the change has lost them.
            for data in subject.refused if self._base else ():
                self.replay(Case.model_validate(data), reduce=True)

    def replay_what_probing_saw(self) -> None:
        """Replays the cases in which probing saw wrong data, a death or a hang."""
        for case in map(
            Case.model_validate, self.subject.corrupting + self._process.lost_in_probing
        ):
            if case.content in self._replayed_probes:
                continue
            self._replayed_probes.add(case.content)
            if all(finding.is_minor for finding in self.replay(case).findings):
                self.mark_inconclusive(
                    "while it was probed, the subject gave wrong KV, died or hung, but it did not "
                    "do so again when that case was replayed"
                )

    def prove(self, *suites: str) -> list[str]:
        """Run the round trips for a search of these suites. Returns the features that passed."""
        collected = Collected(suites[0])
        self.collect(self.ask(Prove(suites=suites)), collected)
        self.begin()  # for what the base has kept, and the subject has now lost
        return collected.returned or []

    def replay(self, case: Case, reduce: bool = False) -> Collected:
        self.begin(case.suite)
        entries = self._matches.of_case(case)
        job = Replay(case=case.to_data(), reduce=reduce, debug=self._debug, entries=entries)
        job.known, job.strict = self.known, self.settings.strict
        collected = Collected(case.suite, None if reduce else case)
        self.collect(self._matches.replays.get(case.content) or self.ask(job), collected)
        return collected

    def collect(self, messages: Iterable[Message], into: Collected) -> View | None:
        """Takes messages until the job ends, or until the child shows a view and waits."""
        unreduced = None
        try:
            for message in messages:
                if isinstance(message, View):
                    return message
                unreduced = message.found if isinstance(message, Reducing) else None
                self._take(message, into)
        except ChildLost as lost:
            self._note_loss(lost, into)
        finally:
            if unreduced:
                self._record(unreduced.model_copy(update={"is_reduced": False}), into.replayed)
        return None

    def _take(self, message: Message, into: Collected) -> None:
        match message:
            case Tally():
                into.tally.add(message)
                if SUITES[into.suite].drives == "engine":
                    self.on_engines.add(message)
                self._count(message)
                into.on_tally(message)
            case NewCoverage(files=coverage):
                self.report.absorb(Report(coverage=coverage))
            case Returned(value=value):
                into.returned = value
            case CorpusEntry():
                into.on_corpus_entry(message)
            case Found():
                into.findings.append(self._record(message, into.replayed))

    def _decided(
        self, found: Found, entries: Iterable[Entry], case: Case | None
    ) -> tuple[Found, Tally]:
        """Decides the standing of a death or a hang, which the child could not triage."""
        subject, violation = self.subject, found.violation
        entry = next((entry for entry in entries if entry.describes(violation)), None)
        base, data = None if entry else self._base, case.to_data() if case else found.case
        is_on_base = bool(base and base.answer(data, violation).fails_like(violation))
        policy = Policy(
            subject.claims, subject.answers_for_engine, self.settings.strict, bool(base)
        )
        found.standing, found.entry = policy.decide(violation, bool(entry), is_on_base), entry
        tally = Tally(violations=Counter([violation.rule]))
        tally.count_if_suppressed(found)
        return found, tally

    def _note_loss(self, lost: ChildLost, into: Collected) -> None:
        into.is_lost = True
        if lost.found:
            matches, case = self._matches, into.replayed
            entries = matches.of_case(case) if case else matches.of_lost_child(lost.found)
            found, tally = self._decided(lost.found, entries, case)
            into.findings.append(self._record(found, case))
            self._count(tally)
        else:
            into.tally.inconclusive.add(str(lost))
            self.mark_inconclusive(str(lost))
        # Each further try costs another import, and after a hang another wait as well.
        died = lost.found and lost.found.violation.consequence == "crash"
        self.losses[into.suite] += 1 if died else _MAX_LOSSES
        if self.losses[into.suite] >= _MAX_LOSSES:
            cause = str(lost).partition("\n")[0]
            # A known hang is suppressed, but what it kept from running has not passed.
            gap = left_out if self.report.verdict == "fail" else unexcused
            self.report.add_gaps(gap(f"{into.suite}: the rest was left out, because {cause}"))

    def _count(self, tally: Tally) -> None:
        self._searched_seconds += tally.seconds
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
            not_checked=[
                *unexcused(*sorted(tally.inconclusive)),
                *left_out(*sorted(tally.left_out)),
                *unseen(*sorted(tally.unseen)),
            ],
            notes=sorted(tally.notes),
            comparison=tally.comparison,
        )
        self.report.absorb(news)

    def _record(self, found: Found, replayed: Case | None) -> Finding:
        after = self._searched_seconds
        finding, case = describe(found, replayed, after, self.settings, self.subject, self.title)
        listed = {known.signature.place[:2] for known in self._matches.known}
        if finding.fails and (finding.rule, finding.where) in listed:
            self.report.absorb(Report(notes=[_REFRESH]))
        if finding.fails and self.settings.exitfirst:
            self.must_stop = True
        if not any(other.makes_needless(finding) for other in self.report.findings):
            try:
                self._save(finding, found, case)
                self.report.findings.append(finding)
                self.report.rules[finding.rule] = "broken"
            finally:  # also if the disk is full
                self._on_finding(finding)
        return finding

    def _save(self, finding: Finding, found: Found, case: Case) -> None:
        texts = {finding.case: files.dumps(case)}
        if finding.scaled_case and found.scaled:
            larger = Case.model_validate(found.scaled.case)
            scaled = case.model_copy(update={"setup": larger.setup, "actions": larger.actions})
            texts[finding.scaled_case] = files.dumps(scaled)
        if finding.trace and found.timeline:
            texts[finding.trace] = perfetto.dumps(found.timeline)
        folder.save(texts, self.settings.out)
