"""A seeded random walk: cheaper per step than the machine, and with weighted actions."""

import random
from collections.abc import Callable
from typing import Any

from kvconform.interpreter import Interpreter, Outcome
from kvconform.search.strategy import MOVES, start_example
from kvconform.suites.moves import Moves


class _Dice(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)


def _swarm(dice: _Dice, moves: Moves[Any]) -> dict[str, float]:
    """One example's actions and weights. Leaving some out keeps them from masking a bug."""
    weights = moves.always | {name: w for name, w in moves.sometimes.items() if moves.chance(2)}
    if "hold" in weights:
        weights["release"] = weights["hold"] / 2
    return {name: weight * dice.choice((0.5, 1, 1, 2.5)) for name, weight in weights.items()}


def walk(interpreter: Interpreter, suite: str, seed: int, take: Callable[[Outcome], bool]) -> None:
    dice = _Dice(seed)
    while True:
        moves = MOVES[suite](dice, interpreter.subject)
        weights = _swarm(dice, moves)
        example = start_example(interpreter, moves)
        for _ in range(dice.integer(moves.length // 4, moves.length)):
            names = [] if example.decided else list(filter(moves.possible, weights))
            if names:
                [name] = dice.choices(names, [weights[n] * moves.urgency(n) for n in names])
                example.apply(moves.draw(name))
        if not take(example.finish()):
            return
