"""Derives from a race the holds that make it show as wrong bytes, as it must on a real device."""

import dataclasses
import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvconform import trace
from kvconform.cases.actions import SUITES, Action, Hold, Poll, Release, Step, with_merged_steps
from kvconform.cases.format import MAX_ACTIONS, Case
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.protocols import Device, DeviceSession
from kvconform.results.messages import ForcedRace

# A real device keeps no schedule. These let the streams lag as far as they may, and run at once.
_SCHEDULES = ((), (1,))
_NEXT_STEP: dict[str, Action] = {"engine": Step(), "queue": Poll()}
_MAX_STEPS_ADDED = 200
_MARGINS = (0, 1, 2, 4, 8)


@dataclasses.dataclass(frozen=True)
class _WithoutRaceDetector:
    simulator: Device
    detects_races = False

    def describe(self) -> dict[str, str]:
        return self.simulator.describe()

    def session(self, events: trace.Trace, schedule: Sequence[int]) -> DeviceSession:
        return self.simulator.session(events, schedule)


class _Race(NamedTuple):
    rule: str
    roles: list[trace.Role]
    """The holds that would keep one of the accesses back, those for the first one first."""
    first: int
    second: int
    """The indices of the actions that launch the two accesses."""


def _roles_of(operation: trace.Operation) -> Iterator[trace.Role]:
    yield from (role for role in reversed(operation.roles) if role != "rank")
    if operation.thread != trace.ENGINE_THREAD:
        yield "thread"


def _find_race(interpreter: Interpreter, case: Case) -> tuple[Outcome, _Race | None]:
    example, races, began_at = interpreter.start(case), [], []

    def note(race: trace.CacheRace | trace.BufferRace) -> None:
        if example.decided:  # the rules have heard it already, and let some races pass
            races.append(race)

    example.bench.trace.listen(trace.CacheRace, note)
    example.bench.trace.listen(trace.BufferRace, note)
    for action in case.actions:
        began_at.append(example.bench.trace.now)
        example.apply(action)
    outcome = example.finish()
    if not races or outcome.violations[-1].consequence != "corruption":
        return outcome, None
    first, second = races[0].first.operation, races[0].second.operation
    indices = (max(0, bisect_right(began_at, op.launched_at - 1) - 1) for op in (first, second))
    roles = list(dict.fromkeys([*_roles_of(first), *_roles_of(second)]))
    return outcome, _Race(outcome.violations[-1].rule, roles, *indices)


def _step_by_step(case: Case) -> list[Action]:
    """The case with the steps of its final drain written out, since the drain lifts every hold."""
    actions: list[Action] = []
    for action in case.actions:
        actions += [Step()] * action.times if isinstance(action, Step) else [action]
    next_step = _NEXT_STEP.get(SUITES[case.suite].drives)
    return actions + ([next_step] * _MAX_STEPS_ADDED if next_step else [])


def _candidates(
    actions: list[Action], written: int, race: _Race, role: trace.Role
) -> Iterator[list[Action]]:
    """The shortest holds first, since a hold also changes what the scheduler does next."""
    hold, release = Hold(role=role), Release(role=role)
    starts = dict.fromkeys([race.first, max(0, race.first - 1), 0])
    # The case's own holds may be what brings the race about, or may delay its second access.
    for keeps_holds, margin, start in itertools.product((True, False), _MARGINS, starts):
        end = race.second + 1 + margin
        held = [action for action in actions[start:end] if action not in (hold, release)]
        rest = [release, *actions[end:written]] if end < written else []
        candidate = [*actions[:start], hold, *held, *rest]
        yield [a for a in candidate if keeps_holds or getattr(a, "role", role) == role]


def _shows_wrong_bytes(interpreter: Interpreter, case: Case) -> bool:
    runs = (interpreter.run(case.model_copy(update={"schedule": s})) for s in _SCHEDULES)
    return all(run.failed and run.violations[-1].consequence == "corruption" for run in runs)


def force_race(interpreter: Interpreter, data: dict[str, Any]) -> dict[str, Any] | None:
    """A `ForcedRace`, or None if the case has no race. `interpreter` is the simulator's."""
    case = Case.model_validate(data)
    outcome, race = _find_race(interpreter, case)
    if not race:
        cause = outcome.inconclusive
        return ForcedRace(unknown_because=cause).model_dump() if cause else None
    actions = _step_by_step(case)
    written = sum(action.times if isinstance(action, Step) else 1 for action in case.actions)
    race = _find_race(interpreter, case.model_copy(update={"actions": tuple(actions)}))[1] or race
    blind = dataclasses.replace(interpreter, device=_WithoutRaceDetector(interpreter.device))
    forced = ForcedRace(rule=race.rule)
    for role in race.roles:
        for candidate in map(with_merged_steps, _candidates(actions, written, race, role)):
            held = case.model_copy(update={"actions": candidate, "schedule": ()})
            if len(candidate) <= MAX_ACTIONS and _shows_wrong_bytes(blind, held):
                forced.cases.append(held.to_data())
                break
    return forced.model_dump()
