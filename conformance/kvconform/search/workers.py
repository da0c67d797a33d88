"""Shares a search between vLLM's own worker and the faster imitation of it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from kvconform import trace
from kvconform.cases.format import Case
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.harness.probing import round_trip

# At three times the cost, that is a fifth of the time.
_ONE_REAL_IN = 13


def _comparisons(interpreter: Interpreter) -> Iterator[Case]:
    """Between them they take each path on which the runner calls the connector."""
    subject = interpreter.subject
    space, can = subject.space, subject.capabilities.__contains__
    changes: dict[str, Any] = {"full_graphs": True}
    changes |= {"draft_tokens": 1} if can("drafts") else {}
    if can("state") and not (space.fixed.get("mla") or space.model):
        full = {"block_size": space.block_sizes[0] if space.block_sizes else 4}
        changes["groups"] = [full, full | {"state": True}]
    for setup in ({}, changes):
        yield round_trip(space, max(space.span, 16), **setup)


def _calls(interpreter: Interpreter, case: Case) -> tuple[list[str], Outcome]:
    """The connector's hooks in each step, and the runner's zeroing of blocks among them."""
    calls: list[tuple[int, str]] = []

    def note_zeroing(event: trace.Computed) -> None:
        if event.operation.label == "block zeroing":
            calls.append((event.operation.launched_at, event.operation.label))

    def watch(example: Example) -> None:
        events = example.bench.trace
        events.listen(trace.Submitted, lambda event: calls.append((events.now, "a request")))
        events.listen(trace.HookCalled, lambda event: calls.append((events.now, event.name)))
        events.listen(trace.Computed, note_zeroing)

    outcome = dataclasses.replace(interpreter, watch=watch).run(case)
    names = itertools.dropwhile("a request".__ne__, (name for _, name in sorted(calls)))
    return [name for name, _ in itertools.groupby(names)], outcome


def difference(real: Interpreter) -> str | None:
    """The first way in which the imitation does not do what this tree's runner does."""
    for case in _comparisons(real):
        (theirs, on_real), (ours, on_fast) = _calls(real, case), _calls(real.fast, case)
        if on_real.imitated_because:
            continue
        pairs = itertools.zip_longest(theirs, ours, fillvalue="nothing more")
        for their_call, our_call in pairs:
            if their_call != our_call:
                return f"the real one came to {their_call} where the imitation came to {our_call}"
        if [v.rule for v in on_real.violations] != [v.rule for v in on_fast.violations]:
            return "they break different rules"
    return None


def turns(interpreter: Interpreter, may_be_fast: bool) -> Iterator[Interpreter]:
    """The interpreter for each example."""
    others = [interpreter.fast] * (_ONE_REAL_IN - 1) if may_be_fast else []
    return itertools.cycle([*others, interpreter])
