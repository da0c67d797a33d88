"""What the four machines share: a subject in a child, holds, and the way that checks raise.

No rule's arguments or precondition depend on what the subject answered, and an action that makes
no sense when its turn comes is skipped. So a program stays valid while it is shrunk, and with a
subject whose timing is real.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import hypothesis
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvconform.cases.actions import SUITES, Action, Hold, Release, ReleaseOne
from kvconform.cases.format import MAX_ACTIONS
from kvconform.report.text import describe_finding, printable
from kvconform.results.messages import Command, Start, View
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import SeededSource
from kvconform.stateful import errors, strategies
from kvconform.stateful.remote import RemoteExample, Run
from kvconform.stateful.standalone import RUNS
from kvconform.trace import Role

_SETTINGS = ("subject", "kv_transfer_config", "vllm", "against", "device", "worker", "strict")


def offers(action: str) -> Callable[["Machine"], bool]:
    def is_offered(machine: "Machine") -> bool:
        return action in machine.view.actions

    return is_offered


class Machine(RuleBasedStateMachine):
    # As in kvconform.toml, which gives whatever is left at None.
    subject: ClassVar[str | None] = None
    kv_transfer_config: ClassVar[dict[str, Any] | str | None] = None
    vllm: ClassVar[str | None] = None
    against: ClassVar[str | None] = None
    device: ClassVar[str | None] = None
    worker: ClassVar[str | None] = None
    strict: ClassVar[bool | None] = None

    suite: ClassVar[str]
    step_count: ClassVar[int] = 1
    """The default for Hypothesis's `stateful_step_count`."""
    checked_by_name: ClassVar[Sequence[str]] = ()
    """The rules that have an invariant of their own."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        test_case: Any = cls.TestCase
        # The explain phase reruns the example hundreds of times to trace lines, of which the
        # subject's are in another process.
        phases = [p for p in test_case.settings.phases if p is not hypothesis.Phase.explain]
        test_case.settings = hypothesis.settings(
            test_case.settings, stateful_step_count=cls.step_count, phases=phases
        )
        run_examples = test_case.runTest

        @functools.wraps(run_examples)
        def run_test(self: Any) -> None:
            __tracebackhide__ = True
            with RUNS.as_a_test(cls.suite, cls._given_settings()):
                run_examples(self)

        test_case.runTest = run_test

    @classmethod
    def _given_settings(cls) -> dict[str, Any]:
        return {key: getattr(cls, key) for key in _SETTINGS}

    def __init__(self, run: Run | None = None) -> None:
        super().__init__()
        self._run = run or RUNS.of(self.suite, self._given_settings())
        self._example: RemoteExample | None = None
        self.actions_taken = 0
        self._is_finished = False
        self._earlier_error = sys.exception()
        self.generator = GENERATORS[self.suite](SeededSource(), self._run.collector.subject)

    @initialize(setup=strategies.setups, schedule=strategies.schedules)
    def start(self, setup: dict[str, Any], schedule: Sequence[int] = ()) -> Any:
        defaults = self._run.collector.subject.space.defaults()
        is_an_engine = SUITES[self.suite].drives == "engine"
        self.setup: Any = SUITES[self.suite].setup(**(defaults if is_an_engine else {}) | setup)
        self._example = self._run.start(Start(setup=setup, schedule=tuple(schedule)))

    @rule(role=strategies.roles)
    def hold(self, role: Role) -> None:
        """A stream, thread or rank lags: it runs only as far as somebody waits for it."""
        self.apply(Hold(role=role))

    @precondition(lambda self: self.view.held)
    @rule(role=strategies.held_roles)
    def release(self, role: Role) -> None:
        self.apply(Release(role=role))

    @precondition(lambda self: self.view.held and offers("release_one")(self))
    @rule(role=strategies.held_roles)
    def release_one(self, role: Role) -> None:
        """One held transfer completes, and the others stay held."""
        self.apply(ReleaseOne(role=role))

    @invariant()
    def the_other_rules_hold(self) -> None:
        """`kvconform rules` lists them. Those that need a drained engine raise in `teardown`."""
        __tracebackhide__ = True
        failures = self._started.failures
        if not failures or failures[0].rule not in self.checked_by_name:
            self._stop_if_over()

    def teardown(self) -> None:
        """Lifts holds and faults, lets all work end, and reads back what was stored."""
        __tracebackhide__ = True
        if self._example is None:
            return
        # Most of what Hypothesis tries while it shrinks, it gives up on halfway.
        is_given_up = sys.exception() is not self._earlier_error
        self._example.send(Command(abandon=is_given_up and self._run.job.is_a_test))
        self._is_finished = True
        if not is_given_up:
            self._raise_what_went_wrong()
            if hypothesis.currently_in_test_context():
                for situation in self._example.collected.tally.reached:
                    hypothesis.event(situation)

    @property
    def view(self) -> View:
        __tracebackhide__ = True
        self._stop_if_over()
        return self._started.view

    def apply(self, action: Action) -> None:
        self.actions_taken += 1
        if self.actions_taken > MAX_ACTIONS:
            raise InvalidArgument(f"an example has more than the limit of {MAX_ACTIONS} actions")
        self._started.send(Command(action=(action.name, action.arguments())))

    def call(self, function: str, *arguments: Any) -> Any:
        """What `module:function` returns in the subject's process. Both ways, values go as JSON."""
        self._started.send(Command(call=(function, list(arguments))))
        if (view := self.view).raised:
            raise RuntimeError(printable(f"{function} raised:\n{view.raised}"))
        return view.returned

    def check(self, rule: str) -> None:
        """Raise if the subject has broken this rule, and no baseline suppresses that."""
        __tracebackhide__ = True
        if any(finding.rule == rule for finding in self._started.failures):
            self._stop_if_over()

    @property
    def _started(self) -> RemoteExample:
        if self._example is None:
            raise InvalidArgument("`start` comes first; to add to it, override it")
        return self._example

    def _stop_if_over(self) -> None:
        """An example ends at its first error, also at one that fails nothing."""
        __tracebackhide__ = True
        if self._started.is_over and not self._is_finished:
            self._raise_what_went_wrong()
            if hypothesis.currently_in_test_context():
                hypothesis.reject()

    def _raise_what_went_wrong(self) -> None:
        __tracebackhide__ = True
        example, collector = self._started, self._run.collector
        if not self._run.job.is_a_test:
            return
        for finding in example.failures:
            if example.collected.is_lost:
                raise errors.SubjectLost(describe_finding(finding))
            raise errors.failure(finding)
        if example.collected.is_lost and collector.report.inconclusive:
            raise errors.SubjectLost(f"inconclusive: {errors.inconclusive(collector.report)}")
        if example.collected.tally.inconclusive:
            raise errors.inconclusive(collector.report)
