"""One search, turn by turn: runs the strategies, counts what ran, and hands on what failed."""

import time
from collections.abc import Callable

from kvconform.cases.format import Case
from kvconform.harness.interpreter import Interpreter, Outcome
from kvconform.results.messages import CorpusEntry, Message, Search, Tally
from kvconform.search.engine import SearchEngine
from kvconform.search.fuzzer import Fuzzer
from kvconform.search.triage import AskBase, Triage

_TALLY_EVERY_SECONDS = 0.5


def count(tally: Tally, outcome: Outcome) -> None:
    tally.stats.update(outcome.stats)
    tally.exercised |= outcome.exercised
    tally.exemptions.update(outcome.exemptions)
    tally.logged_errors.update(outcome.logged_errors)
    tally.reached.update(outcome.reached)
    tally.threads_left |= outcome.threads_left
    if outcome.inconclusive:
        tally.inconclusive.add(outcome.inconclusive)
    elif outcome.refusal:
        tally.refusals[outcome.refusal] += 1


class Campaign:
    def __init__(
        self,
        interpreter: Interpreter,
        send: Callable[[Message], None],
        ask_base: AskBase,
        first: Search,
    ) -> None:
        self._interpreter, self._send = interpreter, send
        self._strategies: dict[tuple[str, str], SearchEngine] = {}
        self._triage = Triage(interpreter, send, ask_base, first)
        self._unsent = Tally()
        interpreter.salts.reseed(first.seed)

    def _start(self, search: Search) -> SearchEngine:
        if search.strategy == "machine":
            from kvconform.search.machine import Machine  # a replay is spared Hypothesis's import

            return Machine(self._interpreter, search.suite, search.seed)
        fuzzer = Fuzzer(self._interpreter, search.suite, search.seed + len(search.kept))
        for kept in search.kept:
            fuzzer.corpus.offer(Case.model_validate(kept.case), kept.behaviours)
        return fuzzer

    def take_turn(self, search: Search) -> None:
        self._search, self._triage.known = search, list(search.known)
        self._seconds, self._examples = 0.0, 0
        if (key := (search.suite, search.strategy)) not in self._strategies:
            self._strategies[key] = self._start(search)
        self._restart_clocks()
        self._strategies[key].run(self._take)
        self._send_tally()

    def _restart_clocks(self) -> None:
        self._since = time.monotonic(), time.process_time()

    def _send_tally(self) -> None:
        self._send(Message(tally=self._unsent))
        self._unsent = Tally()

    def _take(self, outcome: Outcome) -> bool:
        if self._interpreter.must_run_again(outcome):
            outcome = self._interpreter.run(outcome.case)
        tally, search = self._unsent, self._search
        seconds = time.monotonic() - self._since[0]
        tally.seconds += seconds
        tally.cpu_seconds += time.process_time() - self._since[1]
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
            self._send(Message(kept=kept))
        if outcome.violations:
            self._unsent.add(self._triage.take(outcome))
        self._restart_clocks()  # reducing is not search time
        if search.examples is not None:
            return self._examples < search.examples
        return search.seconds is not None and self._seconds < search.seconds
