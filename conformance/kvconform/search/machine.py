"""Each suite as a Hypothesis state machine, whose rules are the suite's actions.

A machine hands its outcome on instead of raising: the search has to go on after a finding, and
one reducer serves every way of finding a case.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from kvconform.cases.actions import SUITES
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.search.engine import GENERATORS, start_example
from kvconform.search.generators.generator import Generator

# After ten examples Hypothesis turns mostly to variations on earlier ones, which here repeat a
# set-up and reach little that is new. A search is therefore many short runs.
_EXAMPLES_PER_RUN = 10


class _Enough(BaseException):
    """Ends Hypothesis's loop without being taken for a failure."""


class _SeededSource:
    def __init__(self, data: st.DataObject) -> None:
        self._data = data

    def integer(self, low: int, high: int) -> int:
        return self._data.draw(st.integers(low, high))


class SuiteMachine(stateful.RuleBasedStateMachine):
    suite: ClassVar[str]
    generator: Generator[Any]

    def __init__(self, interpreter: Interpreter, take: Callable[[Outcome], bool]) -> None:
        super().__init__()
        self._interpreter, self._take = interpreter, take
        self.example: Example | None = None

    @stateful.initialize(data=st.data())
    def start(self, data: st.DataObject) -> None:
        self.generator = GENERATORS[self.suite](_SeededSource(data), self._interpreter.subject)
        self.example = start_example(self._interpreter, self.generator)

    def can(self, name: str) -> bool:
        """Hypothesis itself switches some rules off in each example, as the fuzzer does."""
        return bool(self.example and not self.example.decided and self.generator.possible(name))

    @stateful.precondition(lambda self: not any(map(self.can, SUITES[self.suite].actions)))
    @stateful.rule()
    def idle(self) -> None:
        """Hypothesis needs some rule to be enabled until it decides to stop."""

    def teardown(self) -> None:
        if self.example is None:
            return
        if isinstance(sys.exception(), Exception):  # ours, and Hypothesis is about to raise it
            self.example.abandon()
        elif not self._take(self.example.finish()):
            raise _Enough


def _rule(action: str, name: str) -> Any:
    def apply(self: SuiteMachine) -> None:
        assert self.example
        self.example.apply(self.generator.draw(action))

    apply.__name__ = name
    return stateful.precondition(lambda self: self.can(action))(stateful.rule()(apply))


def _machine(suite: str) -> type[SuiteMachine]:
    # Hypothesis has no weights, so a common action gets several rules.
    rules = {
        f"{action}_{copy}": _rule(action, f"{action}_{copy}")
        for action in SUITES[suite].actions
        for copy in range(math.ceil(GENERATORS[suite].always.get(action, 1)))
    }
    return type(f"{suite.title()}Machine", (SuiteMachine,), {"suite": suite, **rules})


MACHINES = {suite: _machine(suite) for suite in SUITES}


class Machine:
    def __init__(self, interpreter: Interpreter, suite: str, seed: int) -> None:
        self._interpreter, self._suite = interpreter, suite
        self._seeds = (f"{seed}/{run}" for run in itertools.count())

    # Hypothesis draws constants from every loaded module outside site-packages. With a checkout
    # of vLLM, parsing them outlasts the watchdog, and each edit would change what a seed means.
    @mock.patch.object(providers, "is_local_module_file", lambda path: False, create=True)
    def run(self, take: Callable[[Outcome], bool]) -> None:
        settings = hypothesis.settings(
            max_examples=_EXAMPLES_PER_RUN,
            stateful_step_count=GENERATORS[self._suite].length + 1,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(_Enough):
            for seed in self._seeds:
                factory: Any = hypothesis.seed(seed)(
                    lambda: MACHINES[self._suite](self._interpreter, take)
                )
                stateful.run_state_machine_as_test(factory, settings=settings)
