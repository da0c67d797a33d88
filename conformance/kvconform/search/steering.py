"""Draws a search towards the changed code that few examples run."""

import contextlib
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from kvconform.cases.format import Case
from kvconform.coverage import changed_lines, probes

_RARE_BELOW = 1 / 4
_ONE_STEERED_IN = 2
_CASES_PER_TARGET = 8

Target = tuple[str, int]
"""A changed statement, or a branch of a changed `if`: its module's path and its probe there."""


class Steering:
    def __init__(self, base: changed_lines.Roots) -> None:
        self._base = base
        self._probes: dict[str, list[int]] = {}
        self._fresh_examples = 0
        self._fresh_hits: Counter[Target] = Counter()
        self._cases: defaultdict[Target, deque[Case]] = defaultdict(
            lambda: deque(maxlen=_CASES_PER_TARGET)
        )

    def _targets(self) -> Iterator[Target]:
        for path, module in list(probes.measured.items()):  # any example may import more
            if path not in self._probes:
                lines = changed_lines.of_module(path, self._base)
                self._probes[path] = [n for n, p in enumerate(module.probes) if p.line in lines]
            yield from ((path, probe) for probe in self._probes[path])

    def _reached(self) -> list[Target]:
        return [(path, n) for path, n in self._targets() if probes.measured[path].reached[n]]

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Target]]:
        """Gives a list, which afterwards has the targets that ran meanwhile."""
        earlier, reached = self._reached(), list[Target]()
        for path, probe in earlier:
            probes.measured[path].reached[probe] = 0
        try:
            yield reached
        finally:
            reached += self._reached()
            for path, probe in earlier:
                probes.measured[path].reached[probe] = 1

    def note(self, case: Case, reached: list[Target], is_fresh: bool) -> None:
        """Only fresh examples tell what is rare, or steering would make its own targets common."""
        if is_fresh:
            self._fresh_examples += 1
            self._fresh_hits.update(reached)
        for target in reached:
            self._cases[target].append(case)

    def case_to_vary(self, rng: random.Random) -> Case | None:
        most = self._fresh_examples * _RARE_BELOW
        rare = [target for target in self._cases if self._fresh_hits[target] < most]
        if not rare or rng.randrange(_ONE_STEERED_IN):
            return None
        [target] = rng.choices(rare, [1 / (1 + self._fresh_hits[each]) for each in rare])
        return rng.choice(self._cases[target])
