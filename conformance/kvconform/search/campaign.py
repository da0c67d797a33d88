"""One search: counts what ran, and reduces and reports each finding that is new."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

from kvconform.interpreter import Interpreter, Outcome
from kvconform.process.messages import Found, Message, Search, Tally
from kvconform.rules.checker import Violation
from kvconform.search import triage
from kvconform.search.machine import run_machine
from kvconform.search.reducer import reduce
from kvconform.search.strategy import Strategy
from kvconform.search.walker import walk
from kvconform.signature import Signature, disturbances

_STRATEGIES: dict[str, Strategy] = {"machine": run_machine, "walker": walk}
# One place can break one rule for several reasons, but each further try costs a reduction.
_REDUCTIONS, _REDUCTIONS_IF_DISTURBED = 3, 2
_TALLY_EVERY_SECONDS = 0.5


def count(tally: Tally, outcome: Outcome) -> None:
    tally.stats.update(outcome.stats)
    tally.exercised |= outcome.exercised
    tally.reached.update(outcome.reached)
    tally.threads_left |= outcome.threads_left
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
        self._reductions = Counter((known.place, known.needs) for known in search.known)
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
            if search.places is None or violation.place in search.places:
                self._pursue(violation, outcome)
        self._restart_clocks()  # reducing is not search time
        if search.examples is not None:
            return tally.stats["examples"] < search.examples
        return search.seconds is not None and tally.seconds < search.seconds

    def _is_new(self, signature: Signature) -> bool:
        if any(known.explains(signature) for known in self._known):
            return False
        tries = _REDUCTIONS_IF_DISTURBED if signature.needs else _REDUCTIONS
        return self._reductions[signature.place, signature.needs] < tries

    def _pursue(self, violation: Violation, outcome: Outcome) -> None:
        interpreter, case = self._interpreter, outcome.case
        if violation.mild and any(known.place == violation.place for known in self._known):
            return None  # one case for each warning will do
        # Finding out what a case needs costs runs, so first ask whether any answer would matter.
        present = sorted(disturbances(case))
        possible = (n for size in range(len(present) + 1) for n in combinations(present, size))
        if not any(self._is_new(Signature.of(violation, case, needs)) for needs in possible):
            return None
        case = triage.without_needless_disturbances(interpreter, case, violation)
        signature = Signature.of(violation, case, disturbances(case))
        if not self._is_new(signature):
            return None
        self._reductions[signature.place, signature.needs] += 1
        after = self._tally.seconds
        found = Found(violation=violation, case=case.to_data(), after_seconds=after)
        self._send(Message(reducing=found, tally=self._tally))
        case, violation = reduce(interpreter, replace(outcome, case=case), violation)
        signature = Signature.of(violation, case, disturbances(case))
        if any(known.explains(signature) for known in self._known):
            return self._send(Message(tally=self._tally))
        self._known.append(signature)
        found = triage.examine(interpreter, case, violation, signature.needs, outcome.may_vary)
        return self._send(Message(found=found.model_copy(update={"after_seconds": after})))
