"""What the machine and the walker have in common."""

from collections.abc import Callable
from typing import Any

from kvconform.cases.format import Case
from kvconform.interpreter import Example, Interpreter, Outcome
from kvconform.suites.lifecycle import LifecycleMoves
from kvconform.suites.moves import Moves
from kvconform.suites.queue import QueueMoves
from kvconform.suites.ring import RingMoves
from kvconform.suites.stores import StoresMoves

MOVES: dict[str, type[Moves[Any]]] = {
    moves.suite: moves for moves in (LifecycleMoves, StoresMoves, QueueMoves, RingMoves)
}

Strategy = Callable[[Interpreter, str, int, Callable[[Outcome], bool]], None]
"""Runs a suite's examples from a seed for as long as the callback, given each, returns True."""


def start_example(interpreter: Interpreter, moves: Moves[Any]) -> Example:
    case = Case.model_construct(
        format=1,
        suite=moves.suite,
        setup=moves.fitted_setup(),
        actions=(),
        schedule=moves.schedule(),
    )
    example = interpreter.start(case)
    if example.driver:
        moves.driver = example.driver
        for action in moves.opening():
            example.apply(action)
    return example
