"""A reduction gives a small case of the same failure, also when it is in a hurry."""

import dataclasses

import pytest

from kvconform.cases.format import Case
from kvconform.triage.failure import Failure, Retrier
from kvconform.triage.reducer import Limits, reduce

OTHERS = [{"submit": {"request": f"R{n}", "tokens": 3}} for n in range(15)]
LONG = {"submit": {"request": "L", "tokens": 40}}


class Engine:
    """It hangs on a prompt of over 20 tokens, and takes `delay` steps to start on any."""

    def __init__(self, real, delay, steps):
        self._real, self._delay, self._steps, self._hangs = real, delay, steps, False

    def __getattr__(self, name):
        return getattr(self._real, name)

    def submit(self, prompt):
        self._hangs |= len(prompt.tokens) > 20
        self._real.submit(prompt)

    def step(self, aborting=None):
        self._steps.append(aborting)
        self._delay -= 1
        return [] if self._hangs or self._delay >= 0 else self._real.step(aborting)


@pytest.fixture
def reduced(interpreter):
    def run(actions, limits, delay=0):
        plain, steps = interpreter(), []
        subject = dataclasses.replace(
            plain.subject,
            engine=lambda setup, bench: Engine(plain.subject.engine(setup, bench), delay, steps),
        )
        retrier = Retrier(dataclasses.replace(plain, subject=subject))
        outcome = retrier.run(Case(format=1, suite="lifecycle", actions=actions))
        failure, _ = reduce(retrier, Failure(outcome, *outcome.violations), limits)
        assert failure.violation in retrier.interpreter.run(failure.case).violations
        return failure.case.actions, len(steps) / retrier.runs

    return run


def test_with_no_time_left_a_long_example_still_becomes_short(reduced):
    actions, _ = reduced([*OTHERS[:8], LONG, *OTHERS[8:]], Limits(seconds=0))
    assert len(actions) == 1


def test_a_hang_is_reduced_without_waiting_it_out_each_time(reduced):
    [submit], steps_per_run = reduced([*OTHERS, LONG], Limits())
    assert submit.tokens == 21
    assert steps_per_run < 100


def test_a_hang_is_not_reduced_to_a_delay(reduced):
    [submit], _ = reduced([*OTHERS, LONG], Limits(), delay=100)
    assert submit.tokens == 21
