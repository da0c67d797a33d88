"""The one decision on a violation, for searches, replays and lost children alike."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from kvconform.rules.checker import Violation

Standing = Literal["fails", "warning", "old warning", "engine", "base", "baseline"]
"""Only the first fails a run. An old warning is one that the base has too, and the last three say
what excuses a failure."""
ALREADY_KNOWN: tuple[Standing, ...] = ("old warning", "base", "baseline")


class Policy(NamedTuple):
    claims: Collection[str]
    answers_for_engine: bool
    strict: bool
    has_a_base: bool

    def decide(
        self,
        violation: Violation,
        is_listed: bool = False,
        is_on_base: bool = False,
        is_the_engines: bool = False,
    ) -> Standing:
        if not violation.fails(self.claims, self.strict):
            return "old warning" if is_on_base else "warning"
        if is_listed or is_on_base:
            return "baseline" if is_listed else "base"
        # With a base, what has come this far is new, and fails whoever is at fault.
        is_excused = is_the_engines and not (
            self.answers_for_engine or self.strict or self.has_a_base
        )
        return "engine" if is_excused else "fails"
