"""A seeded random walk with weighted actions, which also varies cases that did something new."""

import random
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.search.corpus import Corpus
from kvconform.search.generators.generator import Moves
from kvconform.search.strategy import MOVES, start_example

_HIGHEST_SHARE_OF_VARIATIONS = 0.4
_RECENT_WALKS = 100
_EDITS = 3
_KEYS_CHANGED = (0, 0, 1, 1, 2, 3)


class _Dice(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)


class Walker:
    def __init__(self, interpreter: Interpreter, suite: str, seed: int) -> None:
        self.corpus = Corpus()
        self._interpreter, self._suite = interpreter, suite
        self._dice = _Dice(seed)
        self._staleness = 0.0
        """The share of recent walks that did nothing new."""
        small_setups = list(MOVES[suite].small_setups())
        self._dice.shuffle(small_setups)  # so that workers begin on different ones
        self._small_setups = iter(small_setups)

    def run(self, take: Callable[[Outcome], bool]) -> None:
        while True:
            moves = MOVES[self._suite](self._dice, self._interpreter.subject)
            # While most walks do something new, variations find no more than they do.
            share = _HIGHEST_SHARE_OF_VARIATIONS * self._staleness**2
            varies = self.corpus and self._dice.random() < share
            outcome = (varies and self._vary(moves)) or self._walk(moves)
            if not (outcome.failed or outcome.refusal or outcome.unjudged):
                outcome.is_novel = self.corpus.offer(outcome.case, outcome.behaviours)
                if not varies:
                    self._staleness += ((not outcome.is_novel) - self._staleness) / _RECENT_WALKS
            if not take(outcome):
                return

    def _swarm(self, moves: Moves[Any]) -> dict[str, float]:
        """One example's actions and weights. Leaving some out keeps them from masking a bug."""
        weights = moves.always | {name: w for name, w in moves.sometimes.items() if moves.chance(2)}
        if "hold" in weights:
            weights["release"] = weights["hold"] / 2
        return {name: w * self._dice.choice((0.5, 1, 1, 2.5)) for name, w in weights.items()}

    def _take_steps(
        self, example: Example, moves: Moves[Any], weights: dict[str, float], count: int
    ) -> None:
        for _ in range(count):
            names = [] if example.decided else list(filter(moves.possible, weights))
            if names:
                [name] = self._dice.choices(names, [weights[n] * moves.urgency(n) for n in names])
                example.apply(moves.draw(name))

    def _walk(self, moves: Moves[Any]) -> Outcome:
        weights = self._swarm(moves)
        example = start_example(self._interpreter, moves, next(self._small_setups, None))
        self._take_steps(
            example, moves, weights, moves.dice.integer(moves.length // 4, moves.length)
        )
        return example.finish()

    def _varied_setup(self, parent: Case, moves: Moves[Any]) -> dict[str, Any]:
        other = moves.fitted_setup()
        keys = self._dice.choices(sorted({*parent.setup, *other}), k=moves.pick(_KEYS_CHANGED))
        setup = {key: value for key, value in parent.setup.items() if key not in keys}
        setup |= {key: other[key] for key in keys if key in other}
        try:
            SUITES[self._suite].setup(**setup)
        except ValidationError:
            return parent.setup
        return setup

    def _vary(self, moves: Moves[Any]) -> Outcome | None:
        """A kept case with another set-up, and with actions dropped, drawn anew and put in."""
        dice, parent = self._dice, self.corpus.choose(self._dice)
        changes = {"setup": self._varied_setup(parent, moves), "schedule": moves.schedule()}
        example = self._interpreter.start(parent.model_copy(update=changes))
        if example.driver is None:  # kept from a release that could do more
            example.abandon()
            self.corpus.forget(parent)
            return None
        moves.driver, weights = example.driver, self._swarm(moves)
        moves.names.update(getattr(action, "request", "") for action in parent.actions)
        actions = parent.actions[: 2 * moves.length]
        for action in actions:
            edit = dice.randrange(4) if dice.random() * len(actions) < _EDITS else None
            if edit in (0, 1):
                self._take_steps(example, moves, weights, dice.randint(1, 2))
            if edit != 3 and not example.decided and moves.possible(action.name):
                example.apply(moves.draw(action.name) if edit == 2 else action)
        self._take_steps(example, moves, weights, dice.randrange(moves.length // 8 + 1))
        return example.finish()
