"""A seeded random walk: cheaper per step than the machine, and with weighted actions."""

import random
from collections.abc import Callable

from kvconform.interpreter import Interpreter, Outcome
from kvconform.search.strategy import MOVES, start_example


class _Dice(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)


def walk(interpreter: Interpreter, suite: str, seed: int, take: Callable[[Outcome], bool]) -> None:
    dice = _Dice(seed)
    while True:
        moves = MOVES[suite](dice, interpreter.subject)
        example = start_example(interpreter, moves)
        for _ in range(dice.integer(moves.length // 4, moves.length)):
            names = [] if example.decided else list(filter(moves.enabled, moves.weights))
            if names:
                [name] = dice.choices(names, [moves.weights[name] for name in names])
                example.apply(moves.draw(name))
        if not take(example.finish()):
            return
