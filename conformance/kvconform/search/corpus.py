"""The cases that showed a new behaviour, which the fuzzer goes on to vary."""

import random
from collections import Counter
from collections.abc import Collection

from kvconform.cases.format import Case
from kvconform.cases.signature import features


class Corpus:
    def __init__(self) -> None:
        self._cases: dict[tuple[str, str], Case] = {}
        """The first case with each behaviour under each feature of the set-up."""
        self._times_seen: Counter[tuple[str, str]] = Counter()

    def __bool__(self) -> bool:
        return bool(self._cases)

    def offer(self, case: Case, behaviours: Collection[str]) -> bool:
        """Whether the case is kept."""
        contexts = ["", *sorted(features(case))]
        keys = [(context, behaviour) for behaviour in sorted(behaviours) for context in contexts]
        new = [key for key in keys if key not in self._times_seen]
        self._times_seen.update(keys)
        self._cases.update(dict.fromkeys(new, case))
        return bool(new)

    def choose(self, rng: random.Random) -> Case:
        """Mostly a case that did something rare. Each choice makes it seem less so."""
        keys = list(self._cases)
        [key] = rng.choices(keys, [self._times_seen[key] ** -2 for key in keys])
        self._times_seen[key] += 1
        return self._cases[key]

    def forget(self, case: Case) -> None:
        self._cases = {key: kept for key, kept in self._cases.items() if kept is not case}
