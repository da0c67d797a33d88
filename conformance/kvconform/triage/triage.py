"""Finds out the facts from which each violation's standing is decided, and reports it.

Nothing that lets a run pass is taken on trust. The base or the engine suppresses a failure
only if it fails there too, and a baseline entry only if it needs all that the entry needs.
"""

import functools
import time
from collections.abc import Callable, Sequence

from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature, without
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.results.messages import (
    BY_THE_BASE,
    BY_THE_ENGINE,
    Found,
    Judged,
    Known,
    Message,
    Reducing,
    Replay,
    Tally,
)
from kvconform.results.standing import ALREADY_KNOWN, Policy, Standing
from kvconform.rules.checker import Place, Violation
from kvconform.triage.allowance import Allowance
from kvconform.triage.explain.blame import suspect
from kvconform.triage.explain.examination import as_found, at_serving_sizes, examine, serve_line
from kvconform.triage.failure import Failure, Retrier
from kvconform.triage.reducer import Limits, reduce


class Triage:
    def __init__(
        self,
        interpreter: Interpreter,
        send: Callable[[Message], None],
        job: Judged,
        allowance: Allowance | None = None,
        is_a_test: bool = False,
    ) -> None:
        subject = interpreter.subject
        self._interpreter, self._send, self._is_a_test = interpreter, send, is_a_test
        self._policy = Policy(
            subject.claims, subject.answers_for_engine, job.strict, bool(interpreter.base)
        )
        self._exits_first = job.exits_first
        self._judged: set[Place] = set()
        self._retrier = Retrier(interpreter)
        self._allowance = allowance or Allowance(None, None)
        self._waiting: list[Outcome] = []
        self._tally = Tally()
        self.known = list(job.known)

    def take(self, outcome: Outcome) -> Tally:
        """Counts an example's violations, and those that show while an explanation is tested."""
        began, tally = time.monotonic(), Tally()
        self._waiting, self._tally = [outcome], tally
        while self._waiting:
            outcome = self._waiting.pop()
            for violation in outcome.violations:
                tally.violations[violation.rule] += 1
                since, runs = time.monotonic(), self._retrier.runs
                self._judge(Failure(outcome, violation))
                self._allowance.spend(time.monotonic() - since, self._retrier.runs - runs)
            if self.must_stop:
                break
            if not (self._waiting or self._has_failed):
                self._waiting += self._corrupt_variants()
        tally.inconclusive |= self._retrier.harness_errors
        tally.triage_seconds = time.monotonic() - began
        return tally

    def take_replayed(self, outcome: Outcome, case: Case, replay: Replay) -> Tally:
        """Reports every failure of a saved case, even one that an earlier finding explains."""
        for violation in outcome.violations:
            self._tally.violations[violation.rule] += 1
            failure = Failure(outcome, violation)
            entry = next((entry for entry in replay.entries if entry.describes(violation)), None)
            standing = self._standing(failure, entry)
            is_a_warning = standing in ("warning", "old warning") and not entry
            if is_a_warning and self._was_shown(failure, standing):
                continue
            if replay.reduce:
                failure, _ = reduce(self._retrier, failure, Limits())
            signature = failure.signature
            if entry.conditions is None if entry else standing not in ALREADY_KNOWN:
                signature = self._retrier.with_only_what_it_needs(failure, bool(entry)).signature
            found = self._found(failure, signature, entry, failure.case if replay.reduce else case)
            if replay.reduce and not violation.is_warning:
                found.scaled = at_serving_sizes(self._interpreter, failure)
            self._report(found)
        self._tally.inconclusive |= self._retrier.harness_errors
        return self._tally

    @property
    def _has_failed(self) -> bool:
        return any(known.standing == "fails" for known in self.known)

    @property
    def must_stop(self) -> bool:
        return self._exits_first and self._has_failed

    def _corrupt_variants(self) -> list[Outcome]:
        """The variants that showed other wrong data while a finding was being reduced."""
        variants, self._retrier.corrupt = self._retrier.corrupt, {}
        return [outcome for place, outcome in variants.items() if place not in self._judged]

    def fails_the_test(self, violation: Violation) -> bool:
        """Whether it is plain, without another run, that a machine's test must raise."""
        return (
            self._is_a_test
            and self._policy.decide(violation) == "fails"
            and not (self._interpreter.base or self._known_at(violation, "baseline", "engine"))
        )

    def _known_at(self, violation: Violation, *standings: Standing) -> list[Known]:
        place = violation.place
        return [k for k in self.known if k.signature.place == place and k.standing in standings]

    def _is_preexisting(self, failure: Failure) -> bool:
        ask, violation = self._interpreter.base, failure.violation
        return ask is not None and ask(failure.case, violation).fails_like(violation)

    def _passes_on_base(self, failure: Failure) -> bool:
        ask = self._interpreter.base
        return ask is not None and not ask(failure.case, None).errors

    def _standing(
        self, failure: Failure, entry: Entry | None = None, is_the_engines: bool = False
    ) -> Standing:
        is_on_base = self._is_preexisting(failure)
        return self._policy.decide(failure.violation, bool(entry), is_on_base, is_the_engines)

    def _was_shown(self, failure: Failure, standing: Standing) -> bool:
        """Whether a reported finding has this place and no condition that this failure lacks.
        For a failure that the base has too, the place alone counts."""
        return any(
            standing in ALREADY_KNOWN or known.signature.outline.subsumes(failure.signature)
            for known in self._known_at(failure.violation, standing)
        )

    def _needs_no_test(self, failure: Failure) -> bool:
        """Whether the run has failed in this place already, and the failure is only counted."""
        if self.fails_the_test(failure.violation):
            return bool(self._known_at(failure.violation, "fails"))
        return self._allowance.is_out_of_time and self._was_shown(failure, "fails")

    def _judge(self, failure: Failure) -> None:
        violation, self._retrier.accepts = failure.violation, lambda failure: True
        self._judged.add(violation.place)
        if self._needs_no_test(failure):
            self._tally.failing.add(violation.place)
        elif (standing := self._standing(failure)) != "fails":
            self._show(failure, standing)
        elif self._known_at(violation, "engine") and self._is_the_engines(failure):
            self._tally.suppressed[BY_THE_ENGINE] += 1
        else:
            # If the base fails in another way, only a smaller case can say whether this is new.
            if self._passes_on_base(failure):
                self._retrier.accepts = lambda smaller: not self._is_preexisting(smaller)
            failure, upheld = self._test_explanations(failure)
            if not self._is_explained(failure, upheld):
                self._reduce_and_report(failure, upheld)

    def _show(self, failure: Failure, standing: Standing) -> None:
        """Reports a warning or a pre-existing failure. Only a new warning is reduced."""
        if self._was_shown(failure, standing):
            self._tally.suppressed.update([BY_THE_BASE] * (standing == "base"))
            return
        is_reduced = False
        if standing == "warning":
            self._retrier.accepts = lambda smaller: not self._is_preexisting(smaller)
            failure, is_reduced = reduce(self._retrier, failure, self._allowance.limits(False))
            failure = self._retrier.with_only_what_it_needs(failure)
        found = self._found(failure, failure.signature)
        found.is_reduced = is_reduced
        self._report(found)

    def _found(
        self,
        failure: Failure,
        signature: Signature,
        entry: Entry | None = None,
        case: Case | None = None,
    ) -> Found:
        """Builds the message for a failure. A known failure gets no timeline and no suspect."""
        found, standing = as_found(failure, signature), self._standing(failure, entry)
        found.serve_line = serve_line(self._interpreter.subject, case or failure.case)
        if standing not in ALREADY_KNOWN:
            examine(self._interpreter, case or failure.case, failure, found)
        if standing == "fails" and found.suspect == "engine":
            standing = self._standing(failure, entry, is_the_engines=True)
        found.standing, found.entry = standing, entry if standing == "baseline" else None
        return found

    def _report(self, found: Found) -> None:
        self.known.append(Known(signature=found.signature, standing=found.standing))
        self._tally.count_if_suppressed(found)
        self._send(found)

    def _is_the_engines(self, failure: Failure) -> bool:
        return suspect(self._interpreter, failure.case, failure.violation) == "engine"

    def _test_explanations(self, failure: Failure) -> tuple[Failure, list[Known]]:
        """Rules out each known bug that needs a condition without which the failure stays.
        Returns the failure without those conditions, and the known bugs that are left."""

        @functools.cache
        def stays_without(condition: str) -> Failure | None:
            if (case := without(failure.case, [condition])) is None:
                return None
            outcome = self._retrier.run(case)
            places = [violation.place for violation in outcome.violations]
            if outcome.failed and failure.violation.place not in places:
                self._waiting.append(outcome)  # the known bug was hiding another
            return self._retrier.reproduced_in(outcome, failure)

        violation = failure.violation
        candidates = self._known_at(violation, "baseline") + self._known_at(violation, "fails")
        calmer = None
        for known in (k for k in candidates if k.signature.subsumes(failure.signature)):
            stays = next(filter(None, map(stays_without, sorted(known.signature.conditions))), None)
            others = failure.signature.needs - known.signature.needs
            if not stays and (not others or (stays := self._retrier.without(failure, others))):
                return stays or failure, [known]
            calmer = calmer or stays
        if calmer:
            return self._test_explanations(calmer)
        return failure, [k for k in candidates if k.signature.subsumes(failure.signature)]

    def _is_explained(self, failure: Failure, upheld: Sequence[Known]) -> bool:
        known = next((k for k in upheld if k.signature.explains(failure.signature)), None)
        if known and known.entry:
            self._tally.suppressed[known.entry] += 1
        elif known:
            self._tally.failing.add(known.signature.place)
        return known is not None

    def _reduce_and_report(self, example: Failure, upheld: Sequence[Known]) -> None:
        """Reduces and reports. `upheld` are known failures that match except for a fault."""
        if not upheld:
            self._send(Reducing(found=as_found(example)))
        failure, is_reduced = reduce(
            self._retrier,
            example,
            self._allowance.limits(decides_the_verdict=not self._has_failed),
            lambda smaller: any(known.signature.explains(smaller.signature) for known in upheld),
        )
        # A case that time has cut short has a long workload, and each test of it is a run.
        is_worth_testing = is_reduced or not self._allowance.is_timed
        calmest = self._retrier.with_only_what_it_needs(failure, is_worth_testing)
        failure, signature = failure if is_reduced else calmest, calmest.signature
        if self._is_explained(calmest, [*upheld, *self._known_at(failure.violation, "fails")]):
            return
        if self._is_preexisting(failure):
            self._show(failure, "base")
            return
        found = self._found(failure, signature)
        found.is_reduced = is_reduced
        if found.standing == "fails" and is_reduced and not self._allowance.is_out_of_time:
            found.scaled = at_serving_sizes(self._interpreter, failure)
        self._report(found)
        if found.standing != "fails":
            return
        self._tally.failing.add(signature.place)
        is_testable = signature.conditions and signature.subsumes(example.signature)
        has_time = is_worth_testing and not (self._allowance.is_out_of_time or self.must_stop)
        if is_testable and has_time:
            # A baseline made from this run must suppress this example, so test that now.
            rest, upheld = self._test_explanations(example)
            if not upheld:
                self._reduce_and_report(rest, upheld)
