"""Draws a search towards the aimed lines, situations and rules that few examples reach."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from kvconform.cases.format import Case
from kvconform.coverage import probes
from kvconform.coverage.aim import Aim


class Goal(NamedTuple):
    kind: Literal["line", "situation", "rule"]
    which: probes.Line | str


_SHARES = {"line": 1 / 4, "situation": 1 / 8, "rule": 1 / 12}
"""The share of the examples in which a goal of each kind should be reached."""
_ONE_STEERED_IN = 2
_FEWER_HITS = Goal("situation", "fewer hits than the base")
_CASES_PER_GOAL = 8
_MOST_ACTIONS = 40  # or variations of variations would grow without end


class Steering:
    def __init__(self, aim: Aim) -> None:
        self._aim = aim
        self._probes: dict[str, list[int]] = {}
        self._examples = 0
        self._hits: Counter[Goal] = Counter()
        self._cases: defaultdict[Goal, deque[Case]] = defaultdict(
            lambda: deque(maxlen=_CASES_PER_GOAL)
        )

    def aimed_probes(self, path: str, module: probes.Measured) -> list[int]:
        if path not in self._probes:
            lines = self._aim.lines(path, module.text)
            self._probes[path] = [n for n, probe in enumerate(module.probes) if probe.line in lines]
        return self._probes[path]

    def note(self, reached: Mapping[Goal, Case], is_worth_varying: bool) -> None:
        """Takes each goal that an example reached, with its case. For a situation, the case ends
        where the situation arose."""
        self._examples += 1
        self._hits.update(reached.keys())
        for goal, case in reached.items() if is_worth_varying else ():
            if len(case.actions) <= _MOST_ACTIONS or not self._cases[goal]:
                self._cases[goal].append(case)

    def note_fewer_hits_than_the_base(self, case: Case) -> None:
        """One such example may be a shift in timing, so it takes more like it to fail a run."""
        self._hits[_FEWER_HITS] += 1
        self._cases[_FEWER_HITS].append(case)

    def case_to_go_on_from(self, rng: random.Random) -> Case | None:
        lacking = {
            goal: self._examples * _SHARES[goal.kind] - self._hits[goal] for goal in self._cases
        }
        rare = [goal for goal in lacking if lacking[goal] > 0]
        if not rare or rng.randrange(_ONE_STEERED_IN):
            return None
        [goal] = rng.choices(rare, [lacking[each] ** 2 for each in rare])
        case = min(rng.choices(self._cases[goal], k=2), key=lambda case: len(case.actions))
        if goal.kind == "situation":
            return case
        kept = rng.choice((0, len(case.actions), rng.randint(0, len(case.actions))))
        return case.model_copy(update={"actions": case.actions[:kept]})
