"""Gives each run its own prompts, for a subject whose store outlives an example.

The prompts follow from a salt, which the case records. So a seed fixes the run, and a bug that
depends on the keys comes back when the case is replayed.
"""

import hashlib
import itertools
import secrets

from kvconform import trace
from kvconform.cases.format import Case


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class Salts:
    def __init__(self) -> None:
        self.may_repeat = False
        """Whether the store has been seen to begin each example empty."""
        self.are_random = False
        """Whether it has been seen to hold what an earlier process stored."""
        self._used: set[str] = set()
        self.reseed(0)

    def reseed(self, seed: object) -> None:
        self._seed, self._count = seed, itertools.count()

    def draw(self) -> str:
        return _digest(f"{self._seed} {next(self._count)}")

    def for_a_run_of(self, case: Case) -> str:
        if self.are_random:
            return secrets.token_hex(6)
        salt = case.prompt_salt or _digest(case.content)
        while salt in self._used and not self.may_repeat:
            salt = _digest(salt)
        self._used.add(salt)
        return salt


class EarlierState:
    """Notices a hit on a prompt that this example has not yet begun to compute."""

    def __init__(self) -> None:
        self.was_hit = False
        self._first_tokens: dict[str, int] = {}
        self._begun: set[int | None] = set()

    def on_submitted(self, event: trace.Submitted) -> None:
        self._first_tokens[event.request] = event.text.tokens[0]

    def on_forwarded(self, event: trace.Forwarded) -> None:
        self._begun.add(self._first_tokens.get(event.request))

    def on_looked_up(self, event: trace.LookedUp) -> None:
        if event.hit_tokens and self._first_tokens.get(event.request) not in self._begun:
            self.was_hit = True
