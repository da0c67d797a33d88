"""Shares a search's time, or its examples, among suites and methods."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvconform.config.settings import Settings
from kvconform.core.flags import DEFAULT_SECONDS

# The suites with the cheapest examples go first.
_SUITE_SHARES = {"ring": 1, "queue": 1, "stores": 3, "lifecycle": 12}
_METHOD_SHARES = {"walker": 3, "machine": 1}
# A search goes in rounds that double in length, so that a shallow bug in any suite shows early.
_FIRST_ROUND_SECONDS = 2
_LONGEST_ROUND_SECONDS = 32


class Part(NamedTuple):
    suite: str
    method: str


class Turn(NamedTuple):
    part: Part
    seconds: float | None = None
    examples: int | None = None


def _split(total: int, shares: Sequence[int]) -> list[int]:
    """Whole parts that add up to `total`. If it is too small, the later parts go without."""
    edges = [-(-total * sum(shares[:n]) // sum(shares)) for n in range(len(shares) + 1)]
    return [end - start for start, end in itertools.pairwise(edges)]


def _ends_of_rounds(seconds: float) -> Iterator[float]:
    end = 0.0
    while end < seconds:
        end = min(end + min(max(end, _FIRST_ROUND_SECONDS), _LONGEST_ROUND_SECONDS), seconds)
        yield end


class Budget:
    """For the `chosen` ones of a subject's `suites`, on one of so many workers."""

    def __init__(
        self,
        settings: Settings,
        suites: Sequence[str],
        chosen: Sequence[str],
        worker: tuple[int, int],
    ) -> None:
        shares = {
            Part(suite, method): _SUITE_SHARES[suite] * _METHOD_SHARES[method]
            for method in _METHOD_SHARES
            for suite in _SUITE_SHARES
            if suite in suites and settings.search in (method, "both")
        }
        self._shares = {p: n / sum(shares.values()) for p, n in shares.items() if p.suite in chosen}
        self.seconds = DEFAULT_SECONDS if settings.seconds is None else settings.seconds
        self._examples: dict[Part, int] | None = None
        if settings.examples is not None:
            own = _split(settings.examples, [1] * worker[1])[worker[0] - 1]
            largest_first = sorted(shares, key=lambda part: -shares[part])
            counts = _split(own, [shares[part] for part in largest_first])
            self._examples = dict(zip(largest_first, counts, strict=True))
        self._spent: Counter[Part] = Counter()
        self._dropped: set[str] = set()

    def turns(self) -> Iterator[Turn]:
        """A part is given turns until what it has `spent` reaches its share."""
        ends = _ends_of_rounds(self.seconds) if self._examples is None else [0.0]
        for end, part in ((end, part) for end in ends for part in self._shares):
            while (left := self._left(part, end)) > 0:
                yield (
                    Turn(part, seconds=left)
                    if self._examples is None
                    else Turn(part, None, int(left))
                )

    def _left(self, part: Part, seconds: float) -> float:
        due = seconds * self._shares[part] if self._examples is None else self._examples[part]
        return 0 if part.suite in self._dropped else max(0, due - self._spent[part])

    def spend(self, part: Part, seconds: float, examples: int) -> None:
        self._spent.update({part: seconds if self._examples is None else examples})

    def drop(self, suite: str) -> None:
        self._dropped.add(suite)

    def __str__(self) -> str:
        left = round(sum(self._left(part, self.seconds) for part in self._shares))
        return f"{left} s of search left" if self._examples is None else f"{left} examples left"
