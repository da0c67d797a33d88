"""The reference engine, with the faults that a file beside the calling module turns on.

`wrong-kv` loads without a wait, `harness-error` makes the harness raise, and `no-hits` never hits.
A condition may follow a colon: a set-up key or a request's option that is in use. `hang:` needs
one. The first two add their names to the file `struck` when they show.
"""

import dataclasses
import functools
import operator
from pathlib import Path

from kvconform import trace
from kvconform.config.plugins import load_subject

_VARIANTS = {"wrong-kv": "sync-load-without-wait", "no-hits": "never-hits"}


class Hangs:
    def __init__(self, real, conditions, is_stuck):
        self._real, self._conditions, self._is_stuck = real, conditions, is_stuck

    def __getattr__(self, name):
        return getattr(self._real, name)

    def submit(self, prompt):
        in_use = {"adapter"} if prompt.adapter else set()
        in_use |= {"submit.priority"} if prompt.priority else set()
        in_use |= {"max_tokens"} if prompt.max_tokens > 1 else set()
        self._is_stuck |= bool(in_use & self._conditions)
        self._real.submit(prompt)

    def step(self, aborting=None):
        return [] if self._is_stuck else self._real.step(aborting)


def beside(module_file, lacks=()):
    folder, right = Path(module_file).parent, load_subject("reference", None)

    def strike(name, event):
        with (folder / "struck").open("a") as struck:
            print(name, file=struck)

    def engine(setup, bench):
        faults = [word.partition(":") for word in (folder / "faults").read_text().split()]
        in_use = {"", *setup.model_dump(exclude_defaults=True)}
        active = {name for name, _, condition in faults if condition in in_use}
        for event in (trace.WrongKV, trace.CacheRace):
            bench.trace.listen(event, functools.partial(strike, "wrong-kv"))
        if "harness-error" in active:
            bench.trace.listen(trace.AuditBegan, functools.partial(strike, "harness-error"))
            bench.trace.listen(trace.AuditBegan, operator.neg)
        variant = next((f":{_VARIANTS[name]}" for name in _VARIANTS if name in active), "")
        real = load_subject(f"reference{variant}", None).engine(setup, bench)
        return Hangs(real, {c for name, _, c in faults if name == "hang"}, "hang" in active)

    alone = {"name": "mine", "queue": None, "ring": None, "control": None, "claims": ()}
    capabilities = {*right.capabilities} - {*lacks}
    return dataclasses.replace(right, engine=engine, capabilities=capabilities, **alone)


def on_its_engine(module_file):
    """A connector from elsewhere, whose faults the reference connector shares."""
    engine = beside(module_file)
    return dataclasses.replace(engine, control=lambda: engine, answers_for_engine=False)
