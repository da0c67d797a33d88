"""One search: counts what ran, and reduces and reports each finding that is new."""

import time
from collections import Counter
from collections.abc import Callable

from kvconform.interpreter import Interpreter, Outcome
from kvconform.process.messages import Found, Message, Search, Signature, Tally
from kvconform.rules.checker import Violation
from kvconform.search.machine import run_machine
from kvconform.search.reducer import reduce
from kvconform.search.strategy import Strategy
from kvconform.search.walker import walk

_STRATEGIES: dict[str, Strategy] = {"machine": run_machine, "walker": walk}
# One place can break one rule for several reasons, but each further try costs a reduction.
_REDUCTIONS_PER_PLACE = 3
_TALLY_EVERY_SECONDS = 0.5


def count(tally: Tally, outcome: Outcome) -> None:
    tally.stats.update(outcome.stats)
    tally.exercised |= outcome.exercised
    if outcome.unjudged:
        tally.unjudged.add(outcome.unjudged)
    elif outcome.refusal:
        tally.refusals[outcome.refusal] += 1


class Campaign:
    def __init__(
        self, interpreter: Interpreter, search: Search, send: Callable[[Message], None]
    ) -> None:
        self._interpreter, self._search, self._send = interpreter, search, send
        self._known = list(search.known)
        self._reductions = Counter((known.rule, known.where) for known in search.known)
        self._tally = Tally()
        self._sent_at = 0.0
        self._restart_clocks()

    def run(self) -> Tally:
        search = self._search
        _STRATEGIES[search.strategy](self._interpreter, search.suite, search.seed, self._take)
        return self._tally

    def _restart_clocks(self) -> None:
        self._since = time.monotonic(), time.process_time()

    def _take(self, outcome: Outcome) -> bool:
        tally, search = self._tally, self._search
        tally.seconds += time.monotonic() - self._since[0]
        tally.cpu_seconds += time.process_time() - self._since[1]
        count(tally, outcome)
        tally.stats["examples"] += 1
        if tally.seconds - self._sent_at > _TALLY_EVERY_SECONDS:
            self._sent_at = tally.seconds
            self._send(Message(tally=tally))
        for violation in outcome.violations:
            self._pursue(violation, outcome)
        self._restart_clocks()  # reducing is not search time
        if search.examples is not None:
            return tally.stats["examples"] < search.examples
        return search.seconds is not None and tally.seconds < search.seconds

    def _pursue(self, violation: Violation, outcome: Outcome) -> None:
        place = violation.rule, violation.where
        signature = Signature.of(violation, outcome.case)
        explained = any(known.explains(signature) for known in self._known)
        if explained or self._reductions[place] >= _REDUCTIONS_PER_PLACE:
            return
        self._reductions[place] += 1
        after = self._tally.seconds
        found = Found(violation=violation, case=outcome.case.to_data(), after_seconds=after)
        self._send(Message(reducing=found, tally=self._tally))
        case, violation = reduce(self._interpreter, outcome, violation)
        self._known.append(Signature.of(violation, case))
        self._send(
            Message(found=Found(violation=violation, case=case.to_data(), after_seconds=after))
        )
