"""One search, turn by turn: counts what ran, and reduces and reports each finding that is new."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

from kvconform.cases.format import Case
from kvconform.interpreter import Interpreter, Outcome
from kvconform.process.messages import Found, Kept, Message, Search, Tally
from kvconform.rules.checker import Place, Violation
from kvconform.search import triage
from kvconform.search.reducer import reduce
from kvconform.search.strategy import Strategy
from kvconform.search.walker import Walker
from kvconform.signature import Signature, disturbances

# One place can break one rule for several reasons, but each further try costs a reduction.
_REDUCTIONS, _REDUCTIONS_IF_DISTURBED = 3, 2
_REDUCTION_SECONDS, _HASTY_REDUCTION_SECONDS = 8, 3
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
    def __init__(self, interpreter: Interpreter, send: Callable[[Message], None]) -> None:
        self._interpreter, self._send = interpreter, send
        self._strategies: dict[tuple[str, str], Strategy] = {}
        self._known: list[Signature] = []
        self._reductions: Counter[tuple[Place, frozenset[str]]] = Counter()
        self._unsent = Tally()
        self._seconds_reducing = 0.0

    @property
    def _allowance(self) -> float:
        """For one reduction. Together they add about half to a timed search, and no more."""
        if (total := self._search.seconds_in_all) is None:
            return math.inf
        left = max(total / 2, 2 * _REDUCTION_SECONDS) - self._seconds_reducing
        return max(_HASTY_REDUCTION_SECONDS, min(left, max(_REDUCTION_SECONDS, total / 30)))

    def _start(self, search: Search) -> Strategy:
        if search.strategy == "machine":
            from kvconform.search.machine import Machine  # a replay is spared Hypothesis's import

            return Machine(self._interpreter, search.suite, search.seed)
        walker = Walker(self._interpreter, search.suite, search.seed + len(search.kept))
        for kept in search.kept:
            walker.corpus.offer(Case.model_validate(kept.case), kept.behaviours)
        return walker

    def take_turn(self, search: Search) -> None:
        self._search, self._known = search, list(search.known)
        self._reductions |= Counter((known.place, known.needs) for known in search.known)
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
        tally, search = self._unsent, self._search
        seconds = time.monotonic() - self._since[0]
        tally.seconds += seconds
        tally.cpu_seconds += time.process_time() - self._since[1]
        count(tally, outcome)
        tally.stats["examples"] += 1
        self._seconds += seconds
        self._examples += 1
        if tally.seconds > _TALLY_EVERY_SECONDS:
            self._send_tally()
        if outcome.is_novel:
            kept = Kept(
                format=1, case=outcome.case.to_data(), behaviours=sorted(outcome.behaviours)
            )
            self._send(Message(kept=kept))
        for violation in outcome.violations:
            as_run = Signature.of(violation, outcome.case, disturbances(outcome.case))
            if search.goals is None or self._meets_a_goal(as_run):
                self._pursue(violation, outcome)
                if any(map(self._meets_a_goal, self._known)):
                    return False
        self._seconds_reducing += time.monotonic() - self._since[0] - seconds
        self._restart_clocks()  # reducing is not search time
        if search.examples is not None:
            return self._examples < search.examples
        return search.seconds is not None and self._seconds < search.seconds

    def _meets_a_goal(self, signature: Signature) -> bool:
        return any(goal.is_met_by(signature) for goal in self._search.goals or ())

    def _is_known(self, signature: Signature) -> bool:
        return any(known.explains(signature) for known in self._known)

    def _is_new(self, signature: Signature) -> bool:
        tries = _REDUCTIONS_IF_DISTURBED if signature.needs else _REDUCTIONS
        has_tries_left = self._reductions[signature.place, signature.needs] < tries
        return has_tries_left and not self._is_known(signature)

    def _pursue(self, violation: Violation, outcome: Outcome) -> None:
        interpreter, case = self._interpreter, outcome.case
        if violation.mild and any(known.place == violation.place for known in self._known):
            return  # one case for each warning will do
        # Finding out what a case needs costs runs, so first ask whether any answer would matter.
        present = sorted(disturbances(case))
        possible = (n for size in range(len(present) + 1) for n in combinations(present, size))
        if not any(self._is_new(Signature.of(violation, case, needs)) for needs in possible):
            return
        case = triage.without_needless_disturbances(interpreter, case, violation)
        signature = Signature.of(violation, case, disturbances(case))
        if not self._is_new(signature):
            return
        self._reductions[signature.place, signature.needs] += 1
        if case != outcome.case:  # the failure may now come at another time, such as in the audit
            outcome = replace(interpreter.run(case), case=case)
            violation = next(
                (v for v in outcome.violations if v.place == violation.place), violation
            )
        self._send_tally()
        self._send(Message(reducing=Found(violation=violation, case=case.to_data())))
        case, violation = reduce(interpreter, outcome, violation, self._allowance)
        signature = Signature.of(violation, case, disturbances(case))
        if not self._is_known(signature):
            self._known.append(signature)
            found = triage.examine(interpreter, case, violation, signature.needs, outcome.may_vary)
            self._send(Message(found=found))
