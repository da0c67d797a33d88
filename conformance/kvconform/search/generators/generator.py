"""How a suite draws set-ups and actions, for the fuzzer and for the machines' strategies."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, get_args

from pydantic import ValidationError

from kvconform.cases.actions import SUITES, Action, nth_name
from kvconform.core.features import names_in
from kvconform.coverage.constants import Constants
from kvconform.protocols import Subject
from kvconform.results.messages import SubjectInfo
from kvconform.trace import Role

if TYPE_CHECKING:  # drivers import torch, and the machines' process does without
    from kvconform.harness.drivers.driver import Driver
    from kvconform.harness.example import Example

Item = TypeVar("Item")
SuiteDriver = TypeVar("SuiteDriver", bound="Driver")
_TRIES_FOR_A_RARE_ONE = 3
_TRIES_FOR_A_VALID_SETUP = 20


class RandomSource(Protocol):
    def integer(self, low: int, high: int) -> int:
        """A value from `low` to `high`, both included."""


class SeededSource(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)


@dataclass
class Explored:
    """What the earlier examples of a search have had, so that the next can draw what is rare."""

    examples: int = 0
    with_feature: Counter[str] = field(default_factory=Counter)
    failed_with_feature: Counter[str] = field(default_factory=Counter)
    feature_pairs: Counter[tuple[str, str]] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    actions_at_events: Counter[tuple[str, str]] = field(default_factory=Counter)

    def count(self, setup: Mapping[str, Any], has_failed: bool) -> None:
        names = names_in(setup)
        cost = setup.get("ranks", 1) * setup.get("stages", 1)  # each worker takes its own time
        self.examples += 1
        self.feature_pairs.update(dict.fromkeys(itertools.product(names, names), cost))
        self.with_feature.update(names)
        self.failed_with_feature.update(names if has_failed else ())


class Generator(Generic[SuiteDriver]):
    """For one example. It draws any action from its fields, and asks it whether it applies."""

    suite: ClassVar[str]
    length: ClassVar[int]
    """The most actions in an example."""
    weights: ClassVar[dict[str, float]] = {}
    """Of the actions that every example has. Each other one is in half of the examples."""
    driver: SuiteDriver

    def __init__(
        self,
        rng: RandomSource,
        subject: Subject | SubjectInfo,
        explored: Explored | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.rng, self.subject = rng, subject
        self.explored, self.constants = explored or Explored(), constants or Constants()
        self._names = map(nth_name, itertools.count())
        self._taken_names: set[str] = set()

    def attach(self, example: Example) -> None:
        self.driver = example.driver  # type: ignore[assignment]

    def pick(self, items: Sequence[Item]) -> Item:
        return items[self.rng.integer(0, len(items) - 1)]

    def chance(self, one_in: int) -> bool:
        return self.rng.integer(1, one_in) == one_in

    def pick_a_rare(self, items: Sequence[Item], count: Callable[[Item], float]) -> Item:
        """The rarest of a few, so that an item that can never be counted starves no other."""
        return min((self.pick(items) for _ in range(_TRIES_FOR_A_RARE_ONE)), key=count)

    def new_name(self) -> str:
        return next(name for name in self._names if name not in self._taken_names)

    @staticmethod
    def small_setups() -> Iterator[dict[str, Any]]:
        """Every set-up up to some size, where there are few enough to try them all."""
        return iter(())

    def sizes(self) -> dict[str, Any]:
        raise NotImplementedError

    def setup(self, like: dict[str, Any] | None = None) -> dict[str, Any]:
        """A drawn one, or else `like`, with the keys that the settings pin."""
        model = SUITES[self.suite].setup
        pinned = self.subject.space.pinned_in(model)
        for _ in range(_TRIES_FOR_A_VALID_SETUP):
            try:
                model(**(setup := (like or self.sizes()) | pinned))
                return setup
            except ValidationError:
                like = None
        return pinned

    def schedule(self) -> tuple[int, ...]:
        if self.chance(2):
            return ()
        rarity = self.pick((2, 4, 12))
        length = self.pick((5, 11, 23))
        return tuple(self.rng.integer(1, 4) if self.chance(rarity) else 0 for _ in range(length))

    def audit_limit(self) -> int | None:
        return None

    @property
    def roles(self) -> tuple[Role, ...]:
        return "compute", "store", "load", "thread"

    @property
    def offered(self) -> list[str]:
        """The actions that the subject, the set-up and the settings allow."""
        return [
            name
            for name, action in SUITES[self.suite].actions.items()
            if not (action.why_not_offered(self.driver) or name in self.subject.space.left_out)
        ]

    def values_of(self, action: type[Action], key: str) -> Sequence[Any]:
        """Those to try for one of an action's arguments."""
        declared = action.model_fields[key]
        if key == "role":
            return self.roles
        if declared.annotation is int:
            return [self.pick((1, 1, 2, 3, 5))]
        if declared.annotation is bool:
            return False, True
        return get_args(declared.annotation) if declared.is_required() else [declared.default]

    def candidates(self, name: str) -> list[Action]:
        """The actions of this name that apply now, and would change something."""
        action = SUITES[self.suite].actions[name]
        values = {key: self.values_of(action, key) for key in action.model_fields}
        drawn = (
            action(**dict(zip(values, v, strict=True))) for v in itertools.product(*values.values())
        )
        return [
            each for each in drawn if self.driver.allows(each) and not each.is_futile(self.driver)
        ]

    def repeated(self, actions: Sequence[Action]) -> Iterator[Action]:
        """Those of an earlier example, from which `actions` then goes on."""
        for action in actions:
            self._taken_names.update(getattr(action, key, "") for key in ("request", "job"))
            yield action

    def actions(self) -> Iterator[Action]:
        """Leaving some actions out of each example keeps a shallow bug from masking the others."""
        weights = {name: 0.7 for name in self.offered if self.chance(2)} | self.weights
        weights = {name: weight * self.pick((0.5, 1, 1, 2.5)) for name, weight in weights.items()}
        lots = [name for name, weight in weights.items() for _ in range(round(3 * weight))]
        for _ in range(self.rng.integer(self.length // 4 + 1, self.length)):
            if candidates := self.candidates(self.pick(lots)):
                yield self.pick(candidates)
