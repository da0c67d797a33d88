"""`--search machine`: the same machines, but the search goes on after a finding."""

import contextlib
import itertools
import time
from typing import Any

import hypothesis
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.stateful import run_state_machine_as_test

from kvconform.results.messages import Search
from kvconform.stateful.engine import LifecycleMachine, StoresMachine
from kvconform.stateful.machine import Machine
from kvconform.stateful.queue import QueueMachine
from kvconform.stateful.remote import Run
from kvconform.stateful.ring import RingMachine
from kvconform.verdict.collector import Collected, Collector

MACHINES: dict[str, type[Machine]] = {
    machine.suite: machine
    for machine in (LifecycleMachine, StoresMachine, QueueMachine, RingMachine)
}

# After ten examples, Hypothesis makes five variants of each new one, and so tries few set-ups.
_EXAMPLES_PER_RUN = 20


class _TurnIsOver(BaseException):
    """Ends Hypothesis's loop without being taken for a failure."""


def _is_over(run: Run) -> bool:
    job, tally = run.job, run.tally
    if run.example and not run.example.collected.tally.stats["examples"]:
        return True  # the child was lost, or the harness failed
    if run.collector.must_stop:
        return True
    if job.examples is not None:
        return tally.stats["examples"] >= job.examples
    return tally.seconds >= (job.seconds or 0)


def take_turn(collector: Collector, job: Search, turn: Collected, earlier_turns: int) -> None:
    run, began = Run(collector, job, turn.on_tally, turn.tally), time.process_time()

    def machine() -> Machine:
        if _is_over(run):
            raise _TurnIsOver
        return MACHINES[job.suite](run)

    settings = hypothesis.settings(
        MACHINES[job.suite].TestCase.settings,
        max_examples=_EXAMPLES_PER_RUN,
        phases=[hypothesis.Phase.generate],
        database=None,
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    with contextlib.suppress(_TurnIsOver):
        for attempt in itertools.count():
            seeded: Any = hypothesis.seed(f"{job.seed}/{earlier_turns}/{attempt}")(machine)
            # Every example has been judged by then, whatever Hypothesis makes of them.
            with contextlib.suppress(Flaky, Unsatisfiable):
                run_state_machine_as_test(seeded, settings=settings)
    turn.is_lost = bool(run.example and run.example.collected.is_lost)
    collector.report.stats.search_cpu_s += time.process_time() - began
