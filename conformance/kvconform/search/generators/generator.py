"""How a suite draws set-ups and actions, for the fuzzer and for the machines' strategies."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from kvconform.cases.actions import Action, Hold, Release, nth_name
from kvconform.protocols import Subject
from kvconform.results.messages import SubjectInfo
from kvconform.trace import Role

if TYPE_CHECKING:  # drivers import torch, and the machines' process does without
    from kvconform.harness.drivers.driver import Driver

Item = TypeVar("Item")
SuiteDriver = TypeVar("SuiteDriver", bound="Driver")


class RandomSource(Protocol):
    def integer(self, low: int, high: int) -> int:
        """A value from `low` to `high`, both included."""


class SeededSource(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)


class Generator(Generic[SuiteDriver]):
    """For one example. Has a method that draws each action, under the action's name."""

    suite: ClassVar[str]
    length: ClassVar[int]
    """The most actions in an example."""
    one_short_in: ClassVar[int | None] = None
    """One of so many of the fuzzer's examples is a `short_example`."""
    always: ClassVar[dict[str, float]]
    """The actions of every example, with their weights."""
    sometimes: ClassVar[dict[str, float]]
    """The actions of half the examples."""
    driver: SuiteDriver

    def __init__(self, rng: RandomSource, subject: Subject | SubjectInfo) -> None:
        self.rng = rng
        self.subject = subject
        self.names: set[str] = set()
        """Those that a new request or job may not have."""

    @staticmethod
    def small_setups() -> Iterator[dict[str, Any]]:
        """Every set-up up to some size, where there are few enough to try them all."""
        return iter(())

    def new_name(self) -> str:
        name = next(name for name in map(nth_name, itertools.count()) if name not in self.names)
        self.names.add(name)
        return name

    @property
    def roles(self) -> tuple[Role, ...]:
        return "compute", "store", "load", "thread"

    def pick(self, items: Sequence[Item]) -> Item:
        return items[self.rng.integer(0, len(items) - 1)]

    def chance(self, one_in: int) -> bool:
        return self.rng.integer(1, one_in) == one_in

    def setup(self) -> dict[str, Any]:
        raise NotImplementedError

    def whole_setup(self) -> dict[str, Any]:
        return self.setup()

    def schedule(self) -> tuple[int, ...]:
        if self.chance(2):
            return ()
        rarity = self.pick((2, 4, 12))
        length = self.pick((5, 11, 23))
        return tuple(self.rng.integer(1, 4) if self.chance(rarity) else 0 for _ in range(length))

    def opening(self) -> Iterator[Action]:
        """Actions that bring about a state which random actions seldom reach soon."""
        return iter(())

    def short_example(self) -> Iterator[Action]:
        """All of one. Many bugs take only a rare set-up and one action at the right step."""
        raise NotImplementedError

    def repeated(self, actions: Sequence[Action]) -> Iterator[Action]:
        """Those of an earlier example, in place of an opening."""
        for action in actions:
            self.names.update(getattr(action, key, "") for key in ("request", "job"))
            yield action

    def offers(self, name: str) -> bool:
        """Whether the action is of use with this subject and set-up."""
        return True

    def possible(self, name: str) -> bool:
        """Whether the action makes sense now."""
        if not self.offers(name):
            return False
        if name == "hold":
            return len(self.driver.held) < len(self.roles)
        return name != "release" or bool(self.driver.held)

    def urgency(self, name: str) -> float:
        """A factor on the action's weight, for moments that would soon be over."""
        return 1

    def draw(self, name: str) -> Action:
        action: Action = getattr(self, name)()
        return action

    def hold(self) -> Hold:
        return Hold(role=self.pick([role for role in self.roles if role not in self.driver.held]))

    def release(self) -> Release:
        return Release(role=self.pick(self.driver.held))
