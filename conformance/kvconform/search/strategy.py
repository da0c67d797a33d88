"""What the machine and the walker have in common."""

from collections.abc import Callable
from typing import Any, Protocol

from kvconform.cases.format import Case
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.search.generators.generator import Moves
from kvconform.search.generators.lifecycle import LifecycleMoves
from kvconform.search.generators.queue import QueueMoves
from kvconform.search.generators.ring import RingMoves
from kvconform.search.generators.stores import StoresMoves

MOVES: dict[str, type[Moves[Any]]] = {
    moves.suite: moves for moves in (LifecycleMoves, StoresMoves, QueueMoves, RingMoves)
}


class Strategy(Protocol):
    def run(self, take: Callable[[Outcome], bool]) -> None:
        """Run examples while `take`, given each, returns True. Another call goes on from there."""


def start_example(
    interpreter: Interpreter, moves: Moves[Any], setup: dict[str, Any] | None = None
) -> Example:
    case = Case.model_construct(
        format=1,
        suite=moves.suite,
        setup=setup or moves.fitted_setup(),
        actions=(),
        schedule=moves.schedule(),
        prompt_salt=interpreter.salts.draw() if interpreter.subject.keeps_state else None,
    )
    example = interpreter.start(case)
    if example.driver:
        moves.driver = example.driver
        for action in moves.opening():
            example.apply(action)
    return example
