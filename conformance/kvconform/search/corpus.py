"""The cases that showed a new behaviour, which later searches run again on newer code."""

import random
from collections.abc import Collection

from kvconform.cases.format import Case
from kvconform.cases.signature import features


class Corpus:
    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()
        """Each behaviour under each feature of the set-up."""
        self._inherited: list[Case] = []

    def offer(self, case: Case, behaviours: Collection[str]) -> bool:
        """Whether the case is worth keeping."""
        contexts, known = ["", *features(case)], len(self._seen)
        self._seen.update((context, behaviour) for behaviour in behaviours for context in contexts)
        return len(self._seen) > known

    def inherit(self, case: Case, behaviours: Collection[str]) -> None:
        """From an earlier search."""
        self.offer(case, behaviours)
        self._inherited.append(case)

    def take_inherited(self, rng: random.Random) -> Case | None:
        return self._inherited.pop(rng.randrange(len(self._inherited))) if self._inherited else None
