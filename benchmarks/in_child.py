"""Measurements that run beside the subject, in the child process."""

import contextlib
import gc
import resource
import time
from unittest import mock

from kvconform.actions import Reset, Step, Submit
from kvconform.cases.format import Case
from kvconform.search.walker import Walker

_RULES_AND_TRACING = {
    "kvconform.interpreter.RULES": {},
    "kvconform.interpreter.Example._observers": lambda self, ledger: (),
    "kvconform.model.Model._write": lambda *arguments: None,
    "kvconform.model.Model._attend": lambda *arguments: None,
    "kvconform.model.Model._recur": lambda *arguments: None,
    "kvconform.sim.simulation.Simulation._execute": lambda *arguments: arguments[-2](),
    "kvconform.source.caller": lambda: None,
    "kvconform_adapters.vllm.engine._decisions": lambda step: None,
}


def _walk(interpreter, examples):
    """The cases that passed. It also warms up, as a search does."""
    outcomes = []
    Walker(interpreter, "lifecycle", 0).run(
        lambda o: outcomes.append(o) or len(outcomes) < examples
    )
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    return [outcome.case for outcome in outcomes if not outcome.failed]


def _timed(interpreter, case):
    began = time.process_time()
    steps = interpreter.run(case).stats["steps"]
    return steps, time.process_time() - began


def _rate(runs):
    return sum(steps for steps, _ in runs) / sum(seconds for _, seconds in runs)


def steps_per_second(interpreter, examples):
    """Each case runs with the checks and then without, so that a noisy machine slows both."""
    checked, bare, plain = [], [], []
    for case in _walk(interpreter, examples):
        checked.append(_timed(interpreter, case))
        if case.setup.get("ranks", 1) == 1 and not case.setup.get("disk_tier"):
            plain.append(checked[-1])
        with contextlib.ExitStack() as patches:
            for name, replacement in _RULES_AND_TRACING.items():
                patches.enter_context(mock.patch(name, replacement))
            bare.append(_timed(interpreter, case))
    return {
        "steps per CPU second": _rate(checked),
        "without rules and tracing": _rate(bare),
        "ratio": _rate(checked) / _rate(bare),
        "with them, on one rank and with no disk tier": _rate(plain),
    }


def memory_growth(interpreter, examples):
    peaks = []

    def take(outcome):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        return len(peaks) < 10 * examples

    Walker(interpreter, "lifecycle", 0).run(take)
    few, many = peaks[examples - 1], peaks[-1]
    return {"peak MiB": few, "after ten times the examples": many, "ratio": many / few}


def _conversation(turns):
    """Each turn stores one prompt, and loads it for another."""
    actions = []
    for turn in range(turns):
        first = Submit(request=f"A{turn}", tokens=22, max_tokens=3)
        again = Submit(request=f"B{turn}", tokens=25, prefix=first.request)
        actions += [first, Step(times=8), Reset(), again, Step(times=8)]
    return Case.model_construct(format=1, suite="lifecycle", actions=tuple(actions))


def time_growth(interpreter, turns):
    _walk(interpreter, 3)
    short, long = (
        min(_timed(interpreter, _conversation(count))[1] for _ in range(3))
        for count in (turns, 10 * turns)
    )
    return {"CPU seconds": short, "with ten times the actions": long, "ratio": long / short}
