"""Seeded random examples with weighted actions, among those that earlier searches kept."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kvconform.cases.actions import Action
from kvconform.cases.format import Case
from kvconform.coverage.changed_lines import Roots
from kvconform.harness.interpreter import Interpreter, Outcome
from kvconform.search.corpus import Corpus
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import Generator, SeededSource
from kvconform.search.steering import Steering

_ONE_INHERITED_IN = 4


class Fuzzer:
    def __init__(self, interpreter: Interpreter, suite: str, seed: int, base: Roots = ()) -> None:
        self.corpus = Corpus()
        self._steering = Steering(base)
        self._interpreter, self._suite = interpreter, suite
        self._rng = SeededSource(seed)
        self._reruns = itertools.cycle([False] * (_ONE_INHERITED_IN - 1) + [True])
        small_setups = list(GENERATORS[suite].small_setups())
        self._rng.shuffle(small_setups)  # so that workers begin on different ones
        self._small_setups = iter(small_setups)

    def run(self, take: Callable[[Outcome], bool]) -> None:
        """Run examples while `take`, given each, returns True. Another call goes on from there."""
        while True:
            case = self.corpus.take_inherited(self._rng) if next(self._reruns) else None
            varied = None if case else self._steering.case_to_vary(self._rng)
            with self._steering.watching() as reached:
                outcome = self._interpreter.run_once(case) if case else self._generate(varied)
            if not (outcome.failed or outcome.refusal or outcome.inconclusive):
                self._steering.note(outcome.case, reached, is_fresh=not varied)
                outcome.is_novel = self.corpus.offer(outcome.case, outcome.behaviours)
            if not take(outcome):
                return

    def _swarm(self, generator: Generator[Any]) -> dict[str, float]:
        """One example's actions and weights. Leaving some out keeps them from masking a bug."""
        weights = generator.always | {
            name: w for name, w in generator.sometimes.items() if generator.chance(2)
        }
        if "hold" in weights:
            weights["release"] = weights["hold"] / 2
        return {name: w * self._rng.choice((0.5, 1, 1, 2.5)) for name, w in weights.items()}

    def _random_actions(self, generator: Generator[Any]) -> Iterator[Action]:
        weights = self._swarm(generator)
        for _ in range(self._rng.randint(generator.length // 4, generator.length)):
            if names := list(filter(generator.possible, weights)):
                [name] = self._rng.choices(
                    names, [weights[n] * generator.urgency(n) for n in names]
                )
                yield generator.draw(name)

    def _actions(self, generator: Generator[Any], varied: Case | None) -> Iterator[Action]:
        """Often they begin with the first actions of `varied`, if there is such a case."""
        earlier = varied.actions if varied else ()
        length = generator.pick((0, len(earlier) // 2, self._rng.randint(0, len(earlier))))
        if not length and generator.one_short_in and generator.chance(generator.one_short_in):
            yield from generator.short_example()
            return
        yield from generator.repeated(earlier[:length]) if length else generator.opening()
        yield from self._random_actions(generator)

    def _generate(self, varied: Case | None) -> Outcome:
        generator = GENERATORS[self._suite](self._rng, self._interpreter.subject)
        setup = varied.setup if varied else next(self._small_setups, None)
        setup = generator.whole_setup() if setup is None else setup
        example = self._interpreter.start_empty(self._suite, setup, generator.schedule())
        if example.driver:
            generator.driver = example.driver
            actions = self._actions(generator, varied)
            while not example.decided and (action := next(actions, None)):
                example.apply(action)
        return example.finish()
