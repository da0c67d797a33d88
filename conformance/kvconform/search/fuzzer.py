"""Seeded random examples with weighted actions, and mutations of those that added coverage."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.search.corpus import Corpus
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import Generator, SeededSource

_HIGHEST_SHARE_OF_MUTATIONS = 0.4
_RECENT_EXAMPLES = 100
_EDITS = 3
_KEYS_CHANGED = (0, 0, 1, 1, 2, 3)


class Fuzzer:
    def __init__(self, interpreter: Interpreter, suite: str, seed: int) -> None:
        self.corpus = Corpus()
        self._interpreter, self._suite = interpreter, suite
        self._rng = SeededSource(seed)
        self._staleness = 0.0
        """The share of recent examples that did nothing new."""
        small_setups = list(GENERATORS[suite].small_setups())
        self._rng.shuffle(small_setups)  # so that workers begin on different ones
        self._small_setups = iter(small_setups)

    def run(
        self, take: Callable[[Outcome], bool], choose: Callable[[], Interpreter] | None = None
    ) -> None:
        """Run examples while `take`, given each, returns True. Another call goes on from there."""
        while True:
            self._interpreter = choose() if choose else self._interpreter
            generator = GENERATORS[self._suite](self._rng, self._interpreter.subject)
            # While most fresh examples do something new, mutations find no more.
            share = _HIGHEST_SHARE_OF_MUTATIONS * self._staleness**2
            mutates = self.corpus and self._rng.random() < share
            outcome = (mutates and self._mutate(generator)) or self._generate(generator)
            if not (outcome.failed or outcome.refusal or outcome.inconclusive):
                outcome.is_novel = self.corpus.offer(outcome.case, outcome.behaviours)
                if not mutates:
                    self._staleness += ((not outcome.is_novel) - self._staleness) / _RECENT_EXAMPLES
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

    def _take_steps(
        self, example: Example, generator: Generator[Any], weights: dict[str, float], count: int
    ) -> None:
        for _ in range(count):
            names = [] if example.decided else list(filter(generator.possible, weights))
            if names:
                [name] = self._rng.choices(
                    names, [weights[n] * generator.urgency(n) for n in names]
                )
                example.apply(generator.draw(name))

    def _generate(self, generator: Generator[Any]) -> Outcome:
        weights = self._swarm(generator)
        setup = next(self._small_setups, None) or generator.whole_setup()
        example = self._interpreter.start_empty(self._suite, setup, generator.schedule())
        if example.driver:
            generator.driver = example.driver
            for action in generator.opening():
                example.apply(action)
        self._take_steps(
            example,
            generator,
            weights,
            generator.rng.integer(generator.length // 4, generator.length),
        )
        return example.finish()

    def _mutated_setup(self, parent: Case, generator: Generator[Any]) -> dict[str, Any]:
        other = generator.whole_setup()
        keys = self._rng.choices(sorted({*parent.setup, *other}), k=generator.pick(_KEYS_CHANGED))
        setup = {key: value for key, value in parent.setup.items() if key not in keys}
        setup |= {key: other[key] for key in keys if key in other}
        try:
            SUITES[self._suite].setup(**setup)
        except ValidationError:
            return parent.setup
        return setup

    def _mutate(self, generator: Generator[Any]) -> Outcome | None:
        """A corpus entry with another set-up, and with actions dropped, drawn anew and put in."""
        rng, parent = self._rng, self.corpus.choose(self._rng)
        changes = {
            "setup": self._mutated_setup(parent, generator),
            "schedule": generator.schedule(),
        }
        example = self._interpreter.start(parent.model_copy(update=changes))
        if example.driver is None:  # kept from a release that could do more
            example.abandon()
            self.corpus.forget(parent)
            return None
        generator.driver, weights = example.driver, self._swarm(generator)
        generator.names.update(getattr(action, "request", "") for action in parent.actions)
        actions = parent.actions[: 2 * generator.length]
        for action in actions:
            edit = rng.randrange(4) if rng.random() * len(actions) < _EDITS else None
            if edit in (0, 1):
                self._take_steps(example, generator, weights, rng.randint(1, 2))
            if edit != 3 and not example.decided and generator.possible(action.name):
                example.apply(generator.draw(action.name) if edit == 2 else action)
        self._take_steps(example, generator, weights, rng.randrange(generator.length // 8 + 1))
        return example.finish()
