"""Measurements that run beside the subject, in the child process."""

import contextlib
import dataclasses
import gc
import itertools
import json
import math
import resource
import statistics
import time
import zlib
from pathlib import Path
from unittest import mock

from kvconform.cases import actions, files
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.runner.budget import Budget
from kvconform.search.fuzzer import Fuzzer

_EXAMPLE, _SOURCE = "kvconform.harness.example", "kvconform.core.source"
_CHECKS = {
    "the rules": {
        f"{_EXAMPLE}.RULES": {},
        f"{_EXAMPLE}.Example._observers": lambda self, ledger: (),
        "kvconform_adapters.vllm.engine._decisions": lambda step: None,
    },
    "race detection": {
        "kvconform.sim.simulation.Simulation._execute": lambda *arguments: arguments[-2](),
        f"{_SOURCE}.caller": lambda *frame: None,
    },
    "the model's KV": {
        "kvconform.model.Model._write": lambda *arguments: None,
        "kvconform.model.Model._attend": lambda *arguments: None,
        "kvconform.model.Model._recur": lambda *arguments: None,
    },
}


def _walk(interpreter, examples):
    """The cases that passed. It also warms up, as a search does."""
    outcomes = []
    Fuzzer(interpreter, "lifecycle", 0).run(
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
    """Each case runs with all checks, and then with one after another taken away, so that a noisy
    machine slows all alike."""
    runs = [[] for _ in range(1 + len(_CHECKS))]
    for case in _walk(interpreter, examples):
        runs[0].append(_timed(interpreter, case))
        with contextlib.ExitStack() as patches:
            for without, replacements in zip(runs[1:], _CHECKS.values(), strict=True):
                for name, replacement in replacements.items():
                    patches.enter_context(mock.patch(name, replacement))
                without.append(_timed(interpreter, case))
    rates = list(map(_rate, runs))
    shares = (rates[0] / more - rates[0] / fewer for more, fewer in itertools.pairwise(rates))
    return {
        "steps per CPU second": rates[0],
        "unchecked": rates[-1],
        "ratio": rates[0] / rates[-1],
        **{f"share of {name}": share for name, share in zip(_CHECKS, shares, strict=True)},
    }


def _seconds_to_reach(place, interpreter, seed):
    """The default search's turns, without what it does about the failures that it meets. The
    machines run in the parent, so here their turns are only paid for: this is an upper bound."""
    subject, settings = interpreter.subject, Settings()
    suites = [name for name, suite in actions.SUITES.items() if getattr(subject, suite.drives)]
    budget = Budget(settings, suites, suites, (1, 1))
    fuzzers, reached, began, paid = {}, [], time.process_time(), 0
    for part, seconds, _ in budget.turns():
        if "machine" in part:
            budget.spend(part, seconds + 1e-6, 0)
            paid += seconds
            continue
        origin = zlib.crc32(repr((seed, 1, 1, part.suite, 0)).encode())
        start = time.monotonic()

        def take(outcome, end=start + seconds):
            reached.extend(v for v in outcome.violations if v.place == place)
            return not reached and time.monotonic() < end

        fuzzers.setdefault(part, Fuzzer(interpreter, part.suite, origin)).run(take)
        if reached:
            return time.process_time() - began + paid
        budget.spend(part, time.monotonic() - start, 0)
    return math.inf


def time_to_a_bug(interpreter, bug):
    rule, stem, seeds = bug
    [path] = files.BUNDLED.glob(f"{stem}*")
    [place] = [v.place for v in interpreter.run(files.load(path)).violations if v.rule == rule]
    gc.freeze()
    times = [_seconds_to_reach(place, interpreter, seed) for seed in range(seeds)]
    return {"median CPU seconds": statistics.median(times), "most CPU seconds": max(times)}


def memory_growth(interpreter, examples):
    peaks = []

    def take(outcome):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        return len(peaks) < 10 * examples

    Fuzzer(interpreter, "lifecycle", 0).run(take)
    few, many = peaks[examples - 1], peaks[-1]
    return {"peak MiB": few, "after ten times the examples": many, "ratio": many / few}


def _conversation(turns):
    """Each turn stores one prompt, and loads it for another."""
    Submit, Step, Reset, steps = actions.Submit, actions.Step, actions.Reset, []
    for turn in range(turns):
        first = Submit(request=f"A{turn}", tokens=22, max_tokens=3)
        again = Submit(request=f"B{turn}", tokens=25, prefix=first.request)
        steps += [first, Step(times=8), Reset(), again, Step(times=8)]
    return Case.model_construct(format=1, suite="lifecycle", actions=tuple(steps))


def time_growth(interpreter, turns):
    _walk(interpreter, 3)
    short, long = (
        min(_timed(interpreter, _conversation(count))[1] for _ in range(3))
        for count in (turns, 10 * turns)
    )
    return {"CPU seconds": short, "with ten times the actions": long, "ratio": long / short}


def both_workers(real, examples):
    """Generated cases on each in turn. A verdict is the set of broken rules."""
    fast = dataclasses.replace(real, worker="fast")
    real.subject.load_worker("fast", True)
    cases, runs, differing = [], [], []
    for suite, share in (("lifecycle", 3 / 4), ("stores", 1 / 4)):
        end = len(cases) + round(examples * share)
        Fuzzer(fast, suite, 0).run(lambda o, end=end: cases.append(o.case) or len(cases) < end)
    gc.freeze()
    for case in cases:
        case = case.model_copy(update={"setup": case.setup | {"v1_runner": False}})
        verdicts, costs = [], []
        for interpreter in (real, fast):
            began, outcome = time.process_time(), interpreter.run(case)
            costs.append((outcome.stats["steps"], time.process_time() - began))
            verdicts.append([sorted(v.rule for v in outcome.violations), outcome.inconclusive])
        if verdicts[0] == verdicts[1]:  # or else one of them stopped early
            runs.append(costs)
        else:
            differing.append({"real, fast": verdicts, "case": case.to_data()})
    Path("differing.json").write_text(json.dumps(differing))
    on_real, on_fast = zip(*runs, strict=True)
    return {
        "cases": len(cases),
        "with another verdict (in differing.json)": len(differing),
        "CPU milliseconds for a real step": 1000 / _rate(on_real),
        "a real step, in fast ones": _rate(on_fast) / _rate(on_real),
    }
