"""What the cases and examples that ran on both the subject and the base add up to."""

from collections import Counter
from collections.abc import Collection
from typing import Self

from pydantic import BaseModel, Field

OVERALL, EVERYTHING = "overall", "everything"
_LEAST_SHARE_OF_HITS = 4 / 5
# A shift in timing can change one or two examples either way.
_LEAST_EXAMPLES = 3


def _lost(name: str) -> str:
    if name == EVERYTHING:
        return "the reference connector can store and load a prompt on the base only"
    return f'{name} could be checked on the base only; if that is meant, add "{name}" to leave_out'


class Comparison(BaseModel):
    """The first four count by feature or fault, and for all under `overall`."""

    examples: Counter[str] = Field(default_factory=Counter)
    with_fewer_hits: Counter[str] = Field(default_factory=Counter)
    hit_tokens: Counter[str] = Field(default_factory=Counter)
    hit_tokens_on_base: Counter[str] = Field(default_factory=Counter)
    exercised_on_base: Counter[str] = Field(default_factory=Counter)
    """For each rule, the examples in which it was checked there."""
    failed_only_on_base: Counter[str] = Field(default_factory=Counter)
    """For each rule, the examples that break it there and pass here."""
    only_on_base: list[str] = Field(default_factory=list)
    """The features that the subject has lost, by their names in `leave_out`."""

    def __add__(self, other: Self) -> Self:
        sums = {name: mine + getattr(other, name) for name, mine in self}
        return self.model_copy(update=sums | {"only_on_base": sorted({*sums["only_on_base"]})})

    def _fall_in_hits(self, feature: str) -> str | None:
        here, there = self.hit_tokens[feature], self.hit_tokens_on_base[feature]
        worse = self.with_fewer_hits[feature]
        if worse < _LEAST_EXAMPLES or here > _LEAST_SHARE_OF_HITS * there:
            return None
        when = feature if feature == OVERALL else f"with {feature}"
        return (
            f"hits fell by {1 - here / there:.0%} {when}: "
            f"{here} tokens against the base's {there}, and fewer in {worse} of "
            f"{self.examples[feature]} cases and examples"
        )

    def regressions(self, unexercised: Collection[str]) -> list[str]:
        """A sentence for each regression. `unexercised` are the rules that the run never
        checked."""
        features = [OVERALL] if self._fall_in_hits(OVERALL) else sorted(self.with_fewer_hits)
        rules = [rule for rule in unexercised if self.exercised_on_base[rule] >= _LEAST_EXAMPLES]
        return [
            *filter(None, map(self._fall_in_hits, features)),
            *map(_lost, (*self.only_on_base, *rules)),
        ]
