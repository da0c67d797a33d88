"""Seeded random examples: fresh ones, variations of rare ones, and those of earlier searches."""

import itertools
from collections.abc import Callable

from kvconform.cases.actions import with_merged_steps
from kvconform.cases.format import Case
from kvconform.coverage.aim import Aim
from kvconform.coverage.constants import Constants
from kvconform.coverage.probes import watching
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.search.corpus import Corpus
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import Explored, SeededSource
from kvconform.search.steering import Goal, Steering

_ONE_INHERITED_IN = 4


class Fuzzer:
    def __init__(
        self,
        interpreter: Interpreter,
        suite: str,
        seed: int,
        aim: Aim | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.corpus, self.explored = Corpus(), Explored()
        self.steering, self._constants = Steering(aim or Aim()), constants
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
            beginning = None if case else self.steering.case_to_go_on_from(self._rng)
            lengths: dict[str, int] = {}
            with watching(self.steering.aimed_probes) as lines:
                outcome = (
                    self._interpreter.run_once(case) if case else self._generate(beginning, lengths)
                )
            whole = outcome.case
            reached = {Goal("line", line): whole for line in lines}
            if self._suite == "lifecycle":
                reached |= {Goal("rule", rule): whole for rule in sorted(outcome.exercised)}
                for situation in sorted(outcome.reached):
                    until_then = {"actions": whole.actions[: lengths.get(situation)]}
                    reached[Goal("situation", situation)] = whole.model_copy(update=until_then)
            has_passed = not (outcome.failed or outcome.refusal or outcome.inconclusive)
            self.steering.note(reached, has_passed)
            outcome.case = whole.model_copy(update={"actions": with_merged_steps(whole.actions)})
            outcome.is_novel = has_passed and self.corpus.offer(outcome.case, outcome.behaviours)
            if not take(outcome):
                return

    def _generate(self, beginning: Case | None, lengths: dict[str, int]) -> Outcome:
        """Notes in `lengths` how many actions it took to reach each situation."""
        subject = self._interpreter.subject
        generator = GENERATORS[self._suite](self._rng, subject, self.explored, self._constants)
        setup = beginning.setup if beginning else next(self._small_setups, None)
        if not (beginning and setup and generator.chance(2)):
            setup = generator.setup(setup)
        schedule = beginning.schedule if beginning else generator.schedule()
        example = self._interpreter.start_empty(
            self._suite, setup, schedule, generator.audit_limit()
        )
        if example.driver:
            generator.attach(example)
            earlier = generator.repeated(beginning.actions if beginning else ())
            for action in itertools.chain(earlier, generator.actions()):
                example.apply(action)
                if example.decided:
                    break
                for situation in example.reach.reached:
                    lengths.setdefault(situation, len(example.actions))
        outcome = example.finish()
        self.explored.count(setup, outcome.failed)
        return outcome
