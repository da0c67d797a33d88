"""Shrinks a failing case while it goes on breaking the same rule in the same place."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from kvconform.cases.actions import (
    SUITES,
    Abort,
    Action,
    FailLoad,
    Hold,
    Release,
    ReleaseOne,
    Reset,
    Step,
    Submit,
    nth_name,
    with_merged_steps,
)
from kvconform.cases.format import Case
from kvconform.cases.signature import injected_faults
from kvconform.core.features import features_of
from kvconform.harness.support import resolve_setup
from kvconform.triage.failure import Failure, Retrier

# A count, so that a search for a number of examples gives the same case on any machine.
MAX_RUNS = 200
_MAX_RUNS_IN_REAL_TIME = 60
# However late it is, since a long case seems to need faults that only shift its timing.
_LEAST_RUNS = 20
_MANY = 3
_FEW = 12
_SHORT = 5
_NAMES = ("request", "prefix", "job", "source")


def _towards(value: Any, simplest: Any) -> list[Any]:
    """Values between the two, boldest first."""
    if value == simplest:
        return []
    if type(value) is not int or type(simplest) is not int:
        return [simplest]
    gap = value - simplest
    steps = [simplest, simplest + gap // 2, value - gap // 4, value - (1 if gap > 0 else -1)]
    return [step for step in dict.fromkeys(steps) if step != value]


def _simpler_actions(action: Action) -> Iterator[Action]:
    for key, simplest in action.departures.values():
        for simpler in _towards(getattr(action, key), simplest):
            yield action.model_copy(update={key: simpler})


def _simpler_settings(value: Any, default: Any) -> list[Any]:
    if isinstance(value, list):
        return [value[:i] + value[i + 1 :] for i in range(len(value))]
    # A size below its default is there to make pressure; another would be no simpler to read.
    is_larger = type(value) is int and default is not None and value > default
    return _towards(value, default)[1:] if is_larger else []


class Limits(NamedTuple):
    seconds: float = math.inf
    runs: int = MAX_RUNS


class _Reducer:
    def __init__(
        self, retrier: Retrier, failure: Failure, limits: Limits, will_do: Callable[[Failure], bool]
    ) -> None:
        self.deadline = time.monotonic() + limits.seconds
        self.retrier, self.failure, self.will_do = retrier, failure, will_do
        self.tried = {failure.case.content}
        self.max_runs = min(
            limits.runs, _MAX_RUNS_IN_REAL_TIME if failure.outcome.may_vary else MAX_RUNS
        )
        self.was_cut_short = False
        # Left to itself, a bug in failure recovery would shrink into a plainer one nearby.
        self.needs_fault = self._needs_a_failed_load(failure)

    @property
    def case(self) -> Case:
        return self.failure.case

    def _needs_a_failed_load(self, failure: Failure) -> bool:
        has_one = FailLoad.name in injected_faults(failure.case)
        return has_one and not self.retrier.without(failure, [FailLoad.name])

    def attempt(self, **changes: Any) -> bool:
        """Adopt the changed case if it still fails in the same way."""
        case = self.case.model_copy(update=changes)
        if case.content in self.tried or self.will_do(self.failure):
            return False
        is_spent = len(self.tried) >= self.max_runs or time.monotonic() > self.deadline
        if is_spent and len(self.tried) >= _LEAST_RUNS:
            self.was_cut_short = True
            return False
        self.tried.add(case.content)
        try:
            SUITES[case.suite].setup(**case.setup)
        except ValidationError:
            return False
        again = self.retrier.reproduced_in(
            self.retrier.run(case, self.failure.needs_audit), self.failure
        )
        if again and (not self.needs_fault or self._needs_a_failed_load(again)):
            self.failure = again
        return self.failure is again

    def replace(self, start: int, end: int, *actions: Action) -> bool:
        return self.attempt(
            actions=(*self.case.actions[:start], *actions, *self.case.actions[end:])
        )

    def drop_schedule(self) -> None:
        if len(switches := self.case.setup.get("thread_switches", ())) > 1:
            # A single count does not move when the actions before it go.
            simpler = [[], *([count] for count in dict.fromkeys(switches))]
            any(self.attempt(setup=self.case.setup | {"thread_switches": s}) for s in simpler)
        schedule = self.case.schedule
        if schedule and not self.attempt(schedule=()):
            self.attempt(schedule=(1,))

    def drop_actions(self, least: int = 1) -> None:
        size = max(1, len(self.case.actions) // 2)
        while size >= least:
            end = len(self.case.actions)
            while end > 0:
                self.replace(max(0, end - size), end)
                end = min(end - size, len(self.case.actions))
            size //= 2

    def drop_kinds_of_action(self) -> None:
        """Drops all actions of a kind at once, since most faults and holds play no part."""
        faults = sorted(injected_faults(self.case))
        holds = {Hold.name, Release.name, ReleaseOne.name}
        for dropped in ({*faults, *holds}, holds, *({fault} for fault in faults)):
            left = (a.without(dropped) for a in self.case.actions if a.name not in dropped)
            self.attempt(actions=with_merged_steps(filter(None, left)))

    def drop_pairs(self) -> None:
        """Drops two actions at once, such as a hold and its release."""
        count = len(self.case.actions)
        for first, second in itertools.combinations(range(count if count <= _FEW else 0), 2):
            actions = self.case.actions
            if second < len(actions):
                self.replace(first, second + 1, *actions[first + 1 : second])

    def evict_by_reset(self) -> None:
        """Replaces requests that only push a prefix out of the GPU's cache with one reset."""
        if "reset" not in SUITES[self.case.suite].actions or len(self.case.actions) <= _SHORT:
            return
        submits = [i for i, action in enumerate(self.case.actions) if isinstance(action, Submit)]
        for first, last in itertools.combinations(submits, 2):
            actions = self.case.actions
            kept = [a for a in actions[first + 1 : last] if isinstance(a, Hold | FailLoad)]
            shorter = (actions[first], Step(times=40), Reset(), *kept, *actions[last:])
            if len(shorter) < len(actions) and self.attempt(actions=shorter):
                return

    def merge_steps(self) -> None:
        for index in reversed(range(len(self.case.actions) - 1)):
            match self.case.actions[index : index + 2]:
                case (Step(times=first), Step(times=second)):
                    self.replace(index, index + 2, Step(times=min(first + second, 1000)))
                case (Step() as step, Submit() | Abort() as other):
                    # Moving a step later may bring it next to another.
                    if Step in map(type, self.case.actions[index + 2 : index + 3]):
                        self.replace(index, index + 2, other, step)

    def drop_features(self, one_by_one: bool) -> None:
        keys = sorted(features_of(self.case.setup) & self.case.setup.keys())
        for dropped in ([key] for key in keys) if one_by_one else [keys]:
            if self.case.setup.keys() & dropped:
                self.attempt(setup={k: v for k, v in self.case.setup.items() if k not in dropped})

    def use_plainer_actions(self) -> None:
        """Simplifies all actions of a kind at once, since one left over would be a new finding."""
        for name in sorted({action.name for action in self.case.actions if action.plainer}):
            plainer = ((a.name == name and a.plainer) or a for a in self.case.actions)
            self.attempt(actions=tuple(plainer))

    def simplify_setup(self) -> None:
        defaults = resolve_setup(self.retrier.interpreter.subject, self.case.suite, {})
        # Some keys can only go together, such as a ring's group size and the number in it.
        for pair in itertools.pairwise(self.case.setup) if self.case.suite == "ring" else ():
            self.attempt(setup={k: v for k, v in self.case.setup.items() if k not in pair})
        for key, default in defaults.model_dump(mode="json").items():
            if key not in self.case.setup:
                continue
            rest = {k: v for k, v in self.case.setup.items() if k != key}
            if self.case.setup[key] == default:
                self.failure.outcome.case = self.case.model_copy(update={"setup": rest})
            elif not self.attempt(setup=rest):
                simpler = _simpler_settings(self.case.setup[key], default)
                any(self.attempt(setup=self.case.setup | {key: value}) for value in simpler)

    def simplify_actions(self) -> None:
        index = 0
        while index < len(self.case.actions):
            simpler = _simpler_actions(self.case.actions[index])
            if not any(self.replace(index, index + 1, action) for action in simpler):
                index += 1

    def rename(self) -> None:
        names: dict[str, str] = {}

        def renamed(action: Action) -> Action:
            old = {key: name for key in _NAMES if (name := getattr(action, key, None))}
            ordered = sorted(old.items(), key=lambda item: item[0] in ("request", "job"))
            new = {key: names.setdefault(name, nth_name(len(names))) for key, name in ordered}
            return action.model_copy(update=new)

        self.attempt(actions=tuple(map(renamed, self.case.actions)))


def reduce(
    retrier: Retrier,
    failure: Failure,
    limits: Limits,
    will_do: Callable[[Failure], bool] = lambda failure: False,
) -> tuple[Failure, bool]:
    """The smallest failure found, and whether the reducer ran out of ideas before its limits."""
    if failure.outcome.has_stalled:  # most of each run would be spent waiting
        with retrier.giving_up_on_stalls_early():
            smallest, is_reduced = _run_passes(_Reducer(retrier, failure, limits, will_do))
        confirmed = retrier.reproduced_in(retrier.run(smallest.case), failure)
        if confirmed and smallest is not failure:
            return confirmed, is_reduced
    return _run_passes(_Reducer(retrier, failure, limits, will_do))


def _run_passes(reducer: _Reducer) -> tuple[Failure, bool]:
    # First what makes each further run cheaper, and what tells this finding from others.
    reducer.drop_kinds_of_action()
    reducer.use_plainer_actions()
    reducer.drop_schedule()
    reducer.drop_features(one_by_one=False)
    reducer.drop_actions(least=_MANY)
    reducer.drop_features(one_by_one=True)
    previous = None
    while not previous or reducer.case.content != previous.content:
        previous = reducer.case
        reducer.drop_schedule()
        reducer.drop_actions()
        reducer.evict_by_reset()
        reducer.merge_steps()
        reducer.simplify_setup()
        # The costlier passes wait until the cheap ones have nothing more to take away.
        if len(reducer.case.actions) == len(previous.actions):
            reducer.simplify_actions()
        if reducer.case.content == previous.content:
            reducer.drop_pairs()
    reducer.tried.clear()  # the last ones are beyond the limits
    if reducer.case.audit_limit:
        reducer.attempt(audit_limit=None)
    reducer.use_plainer_actions()
    reducer.rename()
    return reducer.failure, not reducer.was_cut_short
