"""Runs cases and searches against one subject, for the command line and for pytest alike."""

import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kvconform import plugins
from kvconform.actions import SUITES
from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.errors import UsageError
from kvconform.flags import DEFAULT_SECONDS
from kvconform.process.messages import Found, Job, Search, Signature, SubjectInfo, Tally
from kvconform.process.supervisor import ChildLost, Supervisor
from kvconform.report.findings import describe
from kvconform.report.model import CaseResult, Finding, Report, Stats
from kvconform.settings import Settings

_SHARES = {"lifecycle": 5, "stores": 2, "queue": 1, "ring": 1}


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


def _split(total: int, shares: Sequence[int]) -> list[int]:
    """Whole parts that add up to `total`. If it is too small, the later parts go without."""
    edges = [-(-total * sum(shares[:n]) // sum(shares)) for n in range(len(shares) + 1)]
    return [end - start for start, end in itertools.pairwise(edges)]


class Session:
    """`report` grows as the work is done, so it is whole up to any interruption."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        on_finding: Callable[[Finding], None] = lambda finding: None,
    ) -> None:
        self.settings = settings
        self.report = self._blank_report()
        self._supervisor = supervisor
        self._on_finding = on_finding
        self._known: list[Signature] = []
        self._searched_seconds = 0.0
        self._lost_suites: set[str] = set()
        try:
            (settings.out / "cases").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--out: cannot create {settings.out}: {error.strerror}") from None

    def _blank_report(self) -> Report:
        settings = self.settings
        return Report(
            subject=settings.subject_name, device=settings.device_name, seed=settings.seed
        )

    def take_report(self) -> Report:
        """What has been found since the last call. The same finding may then be found again."""
        report, self.report, self._known = self.report, self._blank_report(), []
        return report

    @cached_property
    def _import_paths(self) -> tuple[Path, ...]:
        if self.settings.family == "reference":
            return ()
        releases = plugins.installed("releases")
        return tuple(
            releases.get(self.settings.family, releases["vllm"]).load()(self.settings.vllm)
        )

    def _ask(self, **work: Any) -> Iterator[Any]:
        settings = self.settings
        job = Job(
            subject=settings.subject_name, kv_transfer_config=settings.kv_transfer_config, **work
        )
        errors = []
        for message in self._supervisor.ask(
            settings.device_name, self._import_paths, job, settings.watchdog
        ):
            errors += [message.usage_error] if message.usage_error else []
            if message.harness_error:
                self._doubt(f"an error in the harness:\n{message.harness_error}")
            yield message
        if errors:
            raise UsageError(errors[0])

    @cached_property
    def subject(self) -> SubjectInfo:
        try:
            described = [message.subject for message in self._ask() if message.subject]
        except ChildLost as lost:
            raise UsageError(f"cannot load {self.settings.subject_name}: {lost}") from None
        if not described:
            raise UsageError(
                f"cannot load {self.settings.subject_name}: {self.report.inconclusive[0]}"
            )
        info: SubjectInfo = described[0]
        return info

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
            changes = Settings(subject=variant, device=self.settings.device_name, out=Path(scratch))
            session = Session(self.settings.overridden_by(changes), self._supervisor)
            session._failed_controls = []
            session.run_case(Path(scratch), control, optional=False)
        return "corruption" in [finding.consequence for finding in session.report.findings]

    @cached_property
    def _failed_controls(self) -> list[str]:
        """Without a race detector, a pass means something only if a planted race shows."""
        controls = {} if self.subject.detects_races else files.load_folder(files.CONTROLS)
        return [path.stem for path, case in controls.items() if not self.shows_fault(case)]

    def _doubt(self, reason: str) -> None:
        if reason not in self.report.inconclusive:
            self.report.inconclusive.append(reason)

    def run_case(self, path: Path, case: Case, optional: bool) -> CaseResult:
        """An `optional` case is skipped if it does not fit the subject, not held against it."""
        result = CaseResult(file=str(path), verdict="skipped")
        if case.suite in self._lost_suites:
            result.reason = "the subject hung or died earlier in this suite"
        else:
            tally, findings = self._run(case.suite, case, replay=case.to_data())
            misfits = [
                *(f"the subject did not start: {r}" for r in tally.refusals),
                *tally.unapplied,
            ]
            if any(not finding.warning for finding in findings):
                result.verdict = "fail"
            elif tally.unjudged or (misfits and not optional):
                result.verdict = "inconclusive"
                for misfit in misfits:
                    self._doubt(f"{path}: {misfit}")
            elif not misfits:
                result.verdict = "pass"
            result.reason = "; ".join([*sorted(tally.unjudged), *misfits])
        self.report.cases.append(result)
        return result

    def search(self, suite: str) -> Tally:
        settings = self.settings
        strategies = ("machine", "walker") if settings.search == "both" else (settings.search,)
        parts = [(name, strategy) for name in self.suites for strategy in strategies]
        shares = [_SHARES[name] for name, _ in parts]
        budgets: list[dict[str, Any]]
        if settings.examples is None:
            seconds = DEFAULT_SECONDS if settings.seconds is None else settings.seconds
            budgets = [{"seconds": seconds * share / sum(shares)} for share in shares]
        else:
            budgets = [{"examples": count} for count in _split(settings.examples, shares)]
        seed = zlib.crc32(f"{settings.seed}/{settings.shard[0]}/{suite}".encode())
        total = Tally()
        for (name, strategy), budget in zip(parts, budgets, strict=True):
            if name == suite and any(budget.values()) and suite not in self._lost_suites:
                job = Search(suite=suite, strategy=strategy, seed=seed, known=self._known, **budget)
                tally, _ = self._run(suite, None, search=job)
                total.stats += tally.stats
                total.refusals += tally.refusals
        self._note_gaps(suite, total)
        return total

    def _note_gaps(self, suite: str, tally: Tally) -> None:
        examples, refused = tally.stats["examples"], tally.refusals.total()
        if refused:
            reason = tally.refusals.most_common(1)[0][0]
            text = (
                f"{suite}: the subject did not start in {refused} of {examples} set-ups: {reason}"
            )
            self._doubt(text) if refused == examples else self.report.notes.append(text)
        if suite == "lifecycle" and "load-failure" not in self.subject.capabilities:
            self.report.notes.append("no load was made to fail: the subject declares no way to")

    def require_loads(self, tallies: Sequence[Tally]) -> None:
        """A connector that always misses breaks no rule, and has proved nothing."""
        stats = sum((tally.stats for tally in tallies), Tally().stats)
        if stats["examples"] and not stats["loads"]:
            self._doubt(f"the connector never loaded anything in {stats['examples']} examples")

    def _run(self, suite: str, case: Case | None, **work: Any) -> tuple[Tally, list[Finding]]:
        tally, findings, unreduced = Tally(), [], None
        self.report.vllm, self.report.device_details = (
            self.subject.vllm_version,
            self.subject.device,
        )
        for name in self._failed_controls:
            self._doubt(f"the faulty variant of the control {name} did not fail on this device")
        try:
            for message in self._ask(**work):
                tally, unreduced = message.tally or tally, message.reducing
                if message.found:
                    findings.append(self._record(message.found, case))
        except ChildLost as lost:
            # Each further try would cost another wait for the watchdog and another import.
            self._lost_suites.add(suite)
            self.report.notes.append(f"{suite}: the rest was left out, because {lost}")
            if lost.found:
                lost.found.after_seconds = tally.seconds
                findings.append(self._record(lost.found, case))
            else:
                self._doubt(str(lost))
        finally:
            if unreduced:
                self._record(unreduced, case)
            self._count(tally)
        return tally, findings

    def _count(self, tally: Tally) -> None:
        self._searched_seconds += tally.seconds
        part = self._blank_report()
        part.vllm = self.report.vllm
        part.stats = Stats(**tally.stats, search_cpu_s=tally.cpu_seconds)
        part.rules = dict.fromkeys(tally.exercised, "held")
        part.inconclusive = sorted(tally.unjudged)
        self.report.absorb(part)

    def _record(self, found: Found, replayed: Case | None) -> Finding:
        after = self._searched_seconds + found.after_seconds
        finding, case = describe(found, replayed, after, self.settings, self.subject, self.title)
        signature = Signature.of(found.violation, case)
        # A case that fails is always named, but one and the same warning may suit every case.
        explained = not replayed and any(known.explains(signature) for known in self._known)
        said = [(other.rule, other.where, other.message) for other in self.report.findings]
        warned = finding.warning and (finding.rule, finding.where, finding.message) in said
        if not (explained or warned):
            (self.settings.out / finding.case).write_text(files.dumps(case), encoding="utf-8")
            self._known.append(signature)
            self.report.findings.append(finding)
            self.report.rules[finding.rule] = "broken"
            self._on_finding(finding)
        return finding
