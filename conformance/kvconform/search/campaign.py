"""One search, turn by turn: runs the examples, counts what ran, and hands on what failed."""

import itertools
import time
from collections.abc import Callable

from kvconform.cases.format import Case
from kvconform.coverage.aim import Aim
from kvconform.coverage.constants import Constants
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.results.messages import CorpusEntry, Message, Search, Start, Tally
from kvconform.search.fuzzer import Fuzzer
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import SeededSource
from kvconform.search.relay import AskMachine, relay
from kvconform.triage.allowance import Allowance
from kvconform.triage.comparing import compared
from kvconform.triage.triage import Triage

_TALLY_EVERY_SECONDS = 0.5


def count(tally: Tally, outcome: Outcome) -> None:
    tally.stats.update(outcome.stats)
    tally.exercised |= outcome.exercised
    tally.exemptions.update(outcome.exemptions)
    tally.logged_errors.update(outcome.logged_errors)
    tally.reached.update(outcome.reached)
    tally.unseen |= outcome.unseen
    tally.left_out |= outcome.left_out
    tally.notes |= {f"thread {name} ran on after shutdown" for name in outcome.threads_left}
    if outcome.worker and outcome.worker.imitated_because:
        tally.left_out.add(f"vLLM's model runner was imitated, {outcome.worker.imitated_because}")
    elif outcome.worker:
        tally.stats["real_worker_steps"] += outcome.stats["steps"]
    if outcome.inconclusive:
        tally.inconclusive.add(outcome.inconclusive)
    elif outcome.refusal:
        tally.refusals[outcome.refusal] += 1


class Campaign:
    def __init__(
        self,
        interpreter: Interpreter,
        send: Callable[[Message], None],
        ask_machine: AskMachine,
        first: Search,
        aim: Aim,
        constants: Constants,
    ) -> None:
        self._interpreter, self._send, self._ask_machine = interpreter, send, ask_machine
        self._aim, self._constants = aim, constants
        self._fuzzers: dict[str, Fuzzer] = {}
        allowance = Allowance(first.seconds_in_all, first.examples_in_all)
        self._triage = Triage(interpreter, send, first, allowance, first.is_a_test)
        self._unsent = Tally()
        self._turns_to_compare = itertools.cycle((True, False))
        interpreter.salts.reseed(first.seed)

    def _fuzzer(self, search: Search) -> Fuzzer:
        if search.suite not in self._fuzzers:
            seed = search.seed + len(search.kept)
            fuzzer = Fuzzer(self._interpreter, search.suite, seed, self._aim, self._constants)
            for kept in search.kept:
                fuzzer.corpus.inherit(Case.model_validate(kept.case), kept.behaviours)
            self._fuzzers[search.suite] = fuzzer
        return self._fuzzers[search.suite]

    def take_turn(self, search: Search) -> None:
        self._search, known = search, self._triage.known
        known += [news for news in search.known if news not in known]
        self._seconds, self._examples = 0.0, 0
        self._restart_clocks()
        if not search.start:
            self._fuzzer(search).run(self._take)
        elif outcome := self._example_of_a_machine(search, search.start):
            self._take(outcome)
        self._send_tally()

    def _example_of_a_machine(self, search: Search, start: Start) -> Outcome | None:
        example = self._interpreter.start_empty(search.suite, start.setup, start.schedule)
        generator = GENERATORS[search.suite](SeededSource(), self._interpreter.subject)
        return relay(example, generator, self._ask_machine, self._triage.fails_the_test)

    def _restart_clocks(self) -> None:
        self._since = time.monotonic(), time.process_time()

    def _send_tally(self) -> None:
        self._send(self._unsent)
        self._unsent = Tally()

    def _take(self, outcome: Outcome) -> bool:
        outcome = self._interpreter.settled(outcome, outcome.case)
        tally, search = self._unsent, self._search
        seconds = time.monotonic() - self._since[0]
        tally.seconds += seconds
        tally.cpu_seconds += time.process_time() - self._since[1]
        if next(self._turns_to_compare):
            outcome, comparison = compared(self._interpreter, outcome)
            tally.comparison += comparison
            if comparison.with_fewer_hits.total():  # all are needed to tell by how much, and when
                self._turns_to_compare = itertools.cycle([True])
                self._fuzzer(search).steering.note_fewer_hits_than_the_base(outcome.case)
        count(tally, outcome)
        tally.stats["examples"] += 1
        self._seconds += seconds
        self._examples += 1
        if outcome.failed or tally.seconds > _TALLY_EVERY_SECONDS:
            self._send_tally()
        if outcome.is_novel:
            kept = CorpusEntry(
                format=1, case=outcome.case.to_data(), behaviours=sorted(outcome.behaviours)
            )
            self._send(kept)
        if outcome.violations:
            self._unsent.add(self._triage.take(outcome))
        self._restart_clocks()  # neither comparing nor reducing is search time
        if self._triage.must_stop:
            return False
        if search.examples is not None:
            return self._examples < search.examples
        return search.seconds is not None and self._seconds < search.seconds
