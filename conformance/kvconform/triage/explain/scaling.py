"""Answers "does it happen with my settings?": tries a reduced case at serving sizes, and with as
many of vLLM's defaults as it still fails with."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from kvconform.cases.actions import Action, Append, Step, Submit
from kvconform.cases.adaptation import with_later_steps
from kvconform.cases.format import Case
from kvconform.cases.signature import pressure
from kvconform.core.setups import SMALLEST_SERVING_BLOCK, EngineSetup
from kvconform.harness.support import resolve_setup
from kvconform.results.messages import Scaled
from kvconform.triage.failure import Failure, Retrier

# vLLM raises a hybrid's block until a page of KV is as large as a state: to hundreds of tokens.
_SMALLEST_BLOCK_WITH_STATES = 256
_MOST_STEPS = 3000
"""For all tries together. The departures that are left by then are all given as needed."""
_UNITS = ("match_unit", "kernel_block_size")
_LENGTHS = ("max_model_len", "token_budget", "chunk_limit")


class _Scale:
    def __init__(self, setup: EngineSetup) -> None:
        smallest = min(group.block_size for group in setup.groups)
        wanted = _SMALLEST_BLOCK_WITH_STATES if setup.has_state else SMALLEST_SERVING_BLOCK
        self.factor = -(-wanted // smallest)
        self._setup, self._unit = setup, min(smallest, setup.match_unit or smallest)

    def position(self, tokens: int) -> int:
        """Scales a position, and keeps its distance from the nearest block boundary."""
        boundary = (tokens + (self._unit - 1) // 2) // self._unit * self._unit
        return boundary * self.factor + tokens - boundary

    def setup(self) -> dict[str, Any]:
        setup = self._setup.model_dump(mode="json", exclude_defaults=True)
        setup["groups"] = [
            group.model_dump(exclude_defaults=True)
            | {"block_size": group.block_size * self.factor}
            | ({"window": self.position(group.window)} if group.window else {})
            | ({"attention_chunk": n * self.factor} if (n := group.attention_chunk) else {})
            for group in self._setup.groups
        ]
        setup |= {key: self.position(n) for key in _LENGTHS if (n := getattr(self._setup, key))}
        return setup | {key: setup[key] * self.factor for key in _UNITS if key in setup}

    def action(self, action: Action, outputs: bool, steps: bool) -> Action:
        """With `outputs`, a request's output crosses as many boundaries as it did."""
        changes: dict[str, Any] = {}
        if isinstance(action, Submit):
            changes["tokens"] = tokens = self.position(action.tokens)
            changes["shared"] = action.shared and self.position(action.shared)
            end = self.position(action.tokens + action.max_tokens)
            changes["max_tokens"] = end - tokens if outputs else action.max_tokens
        elif isinstance(action, Append):
            changes["tokens"] = self.position(action.tokens)
        elif isinstance(action, Step) and steps and action.times > 1:
            changes["times"] = action.times * self.factor
        return action.model_copy(update=changes)


def _scaled_up(case: Case, scale: _Scale) -> Iterator[Case]:
    for outputs, steps in ((False, False), (True, False), (True, True)):
        actions = tuple(scale.action(action, outputs, steps) for action in case.actions)
        yield case.model_copy(update={"setup": scale.setup(), "actions": actions})


def _with(case: Case, changes: dict[str, Any]) -> Iterator[Case]:
    setup = {key: value for key, value in (case.setup | changes).items() if value is not None}
    yield (changed := case.model_copy(update={"setup": setup}))
    if changes.get("async_scheduling"):
        yield with_later_steps(changed)


def scale_up(retrier: Retrier, failure: Failure) -> Scaled:
    subject, tried, steps = retrier.interpreter.subject, {failure.case.content}, 0

    def attempt(case: Case) -> Failure | None:
        nonlocal steps
        if case.content in tried or steps > _MOST_STEPS:
            return None
        tried.add(case.content)
        try:
            valid = Case.model_validate(case.to_data())
        except ValidationError:
            return None
        outcome = retrier.run(valid, failure.needs_audit)
        steps += outcome.stats["steps"]
        return retrier.reproduced_in(outcome, failure)

    def setup_of(failure: Failure) -> Any:
        return resolve_setup(subject, failure.case.suite, failure.case.setup)

    scale = _Scale(setup_of(failure))
    cases = _scaled_up(failure.case, scale) if scale.factor > 1 else ()
    larger = next(filter(None, map(attempt, cases)), None)
    best, defaults = larger or failure, subject.space.vllms_defaults(subject.options)
    for keys in (list(defaults), *([key] for key in defaults)):
        changes = {
            key: defaults[key] for key in keys if getattr(setup_of(best), key) != defaults[key]
        }
        best = next(filter(None, map(attempt, _with(best.case, changes))), best)
    setup = setup_of(best)
    keys = [key for key, value in defaults.items() if getattr(setup, key) != value]
    departures = {key: getattr(setup, key) for key in (*keys, *sorted(pressure(best.case)))}
    if scale.factor > 1 and not larger:
        departures["block_size"] = setup.largest_block
    return Scaled(case=best.case.to_data(), departures=departures)
