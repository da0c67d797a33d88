"""The reference engine, with faults that all show in one place and that the file `bugs` turns on.

Each bug is named for what it needs: a switch of the set-up, or a `long` prompt. One that strikes
adds its name to the file `struck`. `bugs` may also hold `stall`, `renamed`, `version=...`,
and `refuses-` before a switch.
"""

import dataclasses
import logging
import os
import socket
import time
import weakref
from pathlib import Path
from unittest import mock

import torch

from kvconform.config.plugins import load_subject

SWITCHES = ("priority", "offload_decode", "async_scheduling")
BUGS = Path(os.environ.get("PLANTED", ""), "bugs")
_cycles = []


class Engine:
    def __init__(self, real, setup, bugs):
        self._real, self._bugs = real, bugs
        self._struck = [bug for bug in SWITCHES if bug in bugs and getattr(setup, bug)]
        self._has_noted = False
        for switch in SWITCHES:
            if getattr(setup, switch) and f"refuses-{switch}" in bugs:
                real.shutdown()
                raise ValueError(f"no {switch}")

    def __getattr__(self, name):
        return getattr(self._real, name)

    def submit(self, prompt):
        if "long" in self._bugs and len(prompt.tokens) > 20:
            self._struck.append("long")
        self._real.submit(prompt)

    def step(self, aborting=None):
        if not self._struck:
            return self._real.step(aborting)
        if not self._has_noted:
            self._has_noted = True
            with BUGS.with_name("struck").open("a") as struck:
                print(*self._struck, file=struck)
        if "stall" in self._bugs:
            return []
        return self._forget() if "renamed" in self._bugs else self._remove()

    def _remove(self):
        raise KeyError("job")

    def _forget(self):
        raise KeyError("job")


def with_bugs(bugs):
    base = load_subject("reference", None)
    version = next((word[8:] for word in bugs() if word.startswith("version=")), None)
    return _around(
        lambda setup, bench: Engine(base.engine(setup, bench), setup, bugs()), vllm_version=version
    )


def _around(engine, **changes):
    base = load_subject("reference", None)
    alone = {"name": "planted", "queue": None, "ring": None, "control": None, "claims": ()}
    return dataclasses.replace(base, engine=engine, **alone, **changes)


def subject():
    return with_bugs(lambda: BUGS.read_text().split())


def _at_start(act):
    base = load_subject("reference", None)

    def engine(setup, bench):
        act(setup)
        return base.engine(setup, bench)

    return _around(engine)


def never_hits_under_a_switch():
    right, wrong = (load_subject(name, None) for name in ("reference", "reference:never-hits"))

    def engine(setup, bench):
        return (wrong if setup.priority or setup.offload_decode else right).engine(setup, bench)

    return _around(engine)


def never_loads():
    return dataclasses.replace(load_subject("reference:never-hits", None), claims=())


def slips_on_hybrid_models():
    return _at_start(lambda setup: [None][len(setup.groups) - 1])


def refuses_large_blocks():
    def refuse(setup):
        if setup.groups[0].block_size == 16:
            raise ValueError("blocks are too large")

    return _at_start(refuse)


def logs_and_fails():
    def fail(setup):
        print("about to open the store")
        logging.getLogger("mine").error("the store is %s", "full")
        try:
            {}["handle"]
        except KeyError as error:
            raise LookupError(os.fsdecode(b"caf\xe9 ") + "x" * 5_000_000) from error

    return _at_start(fail)


def _logging(act):
    def fail_open(setup):
        try:
            act()
        except Exception:
            logging.getLogger("mine").exception("going on without the store")

    return _at_start(fail_open)


def logs_a_bug():
    return _logging(lambda: len(None))


def logs_a_miss():
    return _logging(lambda: {}["evicted"])


def logs_its_own_check():
    def check():
        raise TypeError("the store takes only bytes")

    return _logging(check)


def trips_on_a_collection():
    """At start-up it drops a cycle, and then allocates enough for several collections."""

    def start(setup):
        cycle = type("Cycle", (), {})()
        cycle.itself, alive = cycle, weakref.ref(cycle)
        del cycle
        kept = [[] for _ in range(200_000)]
        with Path("cycles").open("a") as log:
            print(sum(each() is not None for each in _cycles), file=log)
        _cycles.append(alive)
        assert alive() and kept

    return _at_start(start)


def has_a_breakpoint():
    def stop(setup):
        secret = 6 * 7  # noqa: F841
        breakpoint()

    return _at_start(stop)


def _knock(setup=None):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        while True:
            try:
                return socket.create_connection(unused.getsockname())
            except Exception:
                time.sleep(0.1)


def waits_for_its_server():
    return _at_start(_knock)


waits_for_its_server_on_import = _knock


def trips_on_some_keys():
    """It keeps state, and has a bug that only one prompt in sixteen meets."""
    base = load_subject("reference", None)

    class Sharded(Engine):
        def submit(self, prompt):
            if prompt.tokens[0] % 16 == 0:
                raise KeyError(prompt.tokens[0])
            self._real.submit(prompt)

    return _around(
        lambda setup, bench: Sharded(base.engine(setup, bench), setup, []), keeps_state=True
    )


def fails_once():
    starts = []

    def start(setup):
        starts.append(setup.max_model_len)
        if starts.count(99) == 1 and setup.max_model_len == 99:
            raise KeyError("only the first time")

    return _at_start(start)


def copies_unseen():
    """As with a kernel of its own, a real device sees none of its copies."""
    base = load_subject("reference", None)

    def engine(setup, bench):
        bench.cleanup.enter_context(mock.patch.object(torch.Tensor, "copy_", _copy_by_operator))
        return base.engine(setup, bench)

    return dataclasses.replace(_around(engine), capabilities={*base.capabilities} - {"host-tier"})


def _copy_by_operator(target, origin, non_blocking=False):
    return torch.ops.aten.copy_(target, origin, non_blocking)


def dies_in_its_first_process():
    def die_once(setup):
        if not Path("died").exists():
            Path("died").touch()
            os._exit(9)

    return dataclasses.replace(_at_start(die_once), keeps_state=True)
