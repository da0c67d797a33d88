"""Decides what becomes of each violation in a search: it is reported, or shown to be a known one.

Nothing that lets a run pass is taken on trust. The base or the engine suppresses a failure
only if it fails there too, and a baseline entry only if it needs all that the entry needs.
"""

import functools
import time
from collections.abc import Callable, Sequence

from kvconform.cases.signature import without
from kvconform.harness.interpreter import Interpreter, Outcome
from kvconform.results.messages import (
    BY_THE_BASE,
    BY_THE_ENGINE,
    Found,
    Known,
    Message,
    Search,
    Standing,
    Tally,
)
from kvconform.rules.checker import Place, Violation
from kvconform.triage.allowance import Allowance
from kvconform.triage.explain.blame import suspect
from kvconform.triage.explain.examination import as_found, at_serving_sizes, examine
from kvconform.triage.failure import Failure, Retrier
from kvconform.triage.reducer import reduce


class Triage:
    def __init__(
        self, interpreter: Interpreter, send: Callable[[Message], None], search: Search
    ) -> None:
        self._interpreter, self._send, self._search = interpreter, send, search
        self._judged: set[Place] = set()
        self._retrier = Retrier(interpreter)
        self._allowance = Allowance(search.seconds_in_all, search.examples_in_all)
        self._waiting: list[Outcome] = []
        self._tally = Tally()
        self.known: list[Known] = []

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
            if not (self._waiting or self._has_failed):
                self._waiting += self._corrupt_variants()
        tally.inconclusive |= self._retrier.harness_errors
        tally.triage_seconds = time.monotonic() - began
        return tally

    @property
    def _has_failed(self) -> bool:
        return any(known.standing == "fails" for known in self.known)

    def _corrupt_variants(self) -> list[Outcome]:
        """While a warning or a known failure is reduced, a variant may show other wrong data."""
        variants, self._retrier.corrupt = self._retrier.corrupt, {}
        return [outcome for place, outcome in variants.items() if place not in self._judged]

    def fails_the_test(self, violation: Violation) -> bool:
        """Whether it is plain, without another run, that a machine's test must raise."""
        search = self._search
        return (
            search.is_a_test
            and violation.fails(self._interpreter.subject.claims, search.strict)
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

    def _needs_no_test(self, failure: Failure) -> bool:
        """Even with no time left, one that lacks what each finding there needs is another bug."""
        failed = self._known_at(failure.violation, "fails")
        if failed and self.fails_the_test(failure.violation):
            return True
        may_be_known = any(known.signature.outline.is_met_by(failure.signature) for known in failed)
        return may_be_known and self._allowance.is_out_of_time

    def _judge(self, failure: Failure) -> None:
        violation, self._retrier.accepts = failure.violation, lambda failure: True
        self._judged.add(violation.place)
        if not violation.fails(self._interpreter.subject.claims, self._search.strict):
            self._warn(failure)
        elif self._needs_no_test(failure):
            self._tally.failing.add(violation.place)  # as the run has already, in this very place
        elif self._is_preexisting(failure):
            self._tally.suppressed[BY_THE_BASE] += 1
            self._show_as_preexisting(failure)
        elif self._known_at(violation, "engine") and self._is_the_engines(failure):
            self._tally.suppressed[BY_THE_ENGINE] += 1
        else:
            # If the base fails in another way, only a smaller case can say whether this is new.
            if self._passes_on_base(failure):
                self._retrier.accepts = lambda smaller: not self._is_preexisting(smaller)
            self._pursue(failure)

    def _warn(self, failure: Failure) -> None:
        """One lookup gives every miss the same place, so only conditions tell its bugs apart."""
        is_old = self._is_preexisting(failure)
        standing: Standing = "old warning" if is_old else "warning"
        shown = self._known_at(failure.violation, standing)
        if not any(known.signature.outline.is_met_by(failure.signature) for known in shown):
            self._retrier.accepts = lambda smaller: self._is_preexisting(smaller) == is_old
            self._show(failure, standing)

    def _show_as_preexisting(self, failure: Failure) -> None:
        if not self._known_at(failure.violation, "base"):
            self._retrier.accepts = self._is_preexisting
            self._show(failure, "base")

    def _show(self, failure: Failure, standing: Standing) -> None:
        reduced, is_reduced = reduce(self._retrier, failure, self._allowance.limits(False))
        if standing != "base":
            reduced = self._retrier.with_only_what_it_needs(reduced)
        found = examine(self._interpreter, reduced.case, reduced, reduced.signature)
        found.is_reduced, found.is_preexisting = is_reduced, standing != "warning"
        self._report(found, standing)

    def _report(self, found: Found, standing: Standing) -> None:
        self.known.append(Known(signature=found.signature, standing=standing))
        self._send(Message(found=found))

    def _is_the_engines(self, failure: Failure) -> bool:
        return suspect(self._interpreter, failure.case, failure.violation) == "engine"

    def _pursue(self, failure: Failure) -> None:
        failure, upheld = self._test_explanations(failure)
        if not self._is_explained(failure, upheld):
            self._reduce_and_report(failure, upheld)

    def _test_explanations(self, failure: Failure) -> tuple[Failure, list[Known]]:
        """A known bug is no explanation if the failure stays without something that the bug needs.
        Returns the failure without those things, and the known bugs that are left."""

        @functools.cache
        def stays_without(condition: str) -> Failure | None:
            if (case := without(failure.case, [condition])) is None:
                return None
            outcome = self._retrier.run(case)
            places = [violation.place for violation in outcome.violations]
            if outcome.failed and failure.violation.place not in places:
                self._waiting.append(outcome)  # the known bug was hiding another
            return self._retrier.same_in(outcome, failure)

        violation = failure.violation
        candidates = self._known_at(violation, "baseline") + self._known_at(violation, "fails")
        calmer = None
        for known in (k for k in candidates if k.signature.is_met_by(failure.signature)):
            stays = next(filter(None, map(stays_without, sorted(known.signature.conditions))), None)
            others = failure.signature.needs - known.signature.needs
            if not stays and (not others or (stays := self._retrier.without(failure, others))):
                return stays or failure, [known]
            calmer = calmer or stays
        if calmer:
            return self._test_explanations(calmer)
        return failure, [k for k in candidates if k.signature.is_met_by(failure.signature)]

    def _is_explained(self, failure: Failure, upheld: Sequence[Known]) -> bool:
        known = next((k for k in upheld if k.signature.explains(failure.signature)), None)
        if known and known.entry:
            self._tally.suppressed[known.entry] += 1
        elif known:
            self._tally.failing.add(known.signature.place)
        return known is not None

    def _reduce_and_report(self, example: Failure, upheld: Sequence[Known]) -> None:
        """What is `upheld` explains all but a fault or an abort, which may only shift timing."""
        if not upheld:
            self._send(Message(reducing=as_found(example)))
        failure, is_reduced = reduce(
            self._retrier,
            example,
            self._allowance.limits(decides_the_verdict=not self._has_failed),
            lambda smaller: any(known.signature.explains(smaller.signature) for known in upheld),
        )
        # A case that time has cut short has a long workload, and each test of it is a run.
        is_worth_testing = is_reduced or self._search.seconds_in_all is None
        calmest = self._retrier.with_only_what_it_needs(failure, is_worth_testing)
        failure, signature = failure if is_reduced else calmest, calmest.signature
        if self._is_explained(calmest, [*upheld, *self._known_at(failure.violation, "fails")]):
            return
        if self._is_preexisting(failure):
            self._tally.suppressed[BY_THE_BASE] += 1
            self._show_as_preexisting(failure)
            return
        found = examine(self._interpreter, failure.case, failure, signature)
        found.is_reduced = is_reduced
        if found.suspect == "engine" and not self._answers_for_engine:
            self._tally.suppressed[BY_THE_ENGINE] += 1
            self._report(found, "engine")
            return
        if is_reduced and not self._allowance.is_out_of_time:
            found.scaled = at_serving_sizes(self._interpreter, failure)
        self._report(found, "fails")
        self._tally.failing.add(signature.place)
        is_testable = signature.conditions and signature.is_met_by(example.signature)
        if is_testable and is_worth_testing and not self._allowance.is_out_of_time:
            # A baseline made from this run must suppress this example, so test that now.
            rest, upheld = self._test_explanations(example)
            if not upheld:
                self._reduce_and_report(rest, upheld)

    @property
    def _answers_for_engine(self) -> bool:
        """With a base, what has come this far is new, and fails whoever is at fault."""
        interpreter = self._interpreter
        return (
            interpreter.subject.answers_for_engine or self._search.strict or bool(interpreter.base)
        )
