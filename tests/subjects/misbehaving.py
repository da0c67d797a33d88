"""Prefetch rings that go wrong in the ways that only a supervising process survives."""

import _thread
import contextlib
import ctypes
import dataclasses
import os
import subprocess
import threading
from pathlib import Path

import torch

from kvconform.plugins import load_subject
from kvconform.protocols import Subject


def _ring_that(misbehave, name):
    def layer(states):
        misbehave()
        return states

    return Subject(name=name, ring=lambda setup, modules, bench: [*modules, layer])


def _block_natively():
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.acquire()


def blocks():
    return _ring_that(_block_natively, "blocks")


def deadlocks():
    return _ring_that(threading.Event().wait, "deadlocks")


def segfaults():
    return _ring_that(lambda: ctypes.string_at(1, 1 << 20), "segfaults")


def exits():
    return _ring_that(lambda: os._exit(7), "exits")


def _capture_quietly():
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph()


def captures_a_graph():
    return _ring_that(_capture_quietly, "captures a graph")


def _shout():
    raise ValueError("\x1b[2Jgone")


def shouts():
    return _ring_that(_shout, "shouts")


def leaves_a_mark():
    Path("imported").touch()
    return _ring_that(lambda: None, "leaves a mark")


def says_it_ran():
    return _ring_that(Path("ran").touch, "says it ran")


def litters_and_segfaults():
    def ring(setup, modules, bench):
        shared = Path(f"/dev/shm/litter-{os.getpid()}").open("w")  # noqa: SIM115
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with Path("litter").open("a") as litter:
            print(helper.pid, shared.name, file=litter)
        return [lambda states: (shared, ctypes.string_at(1, 1 << 20))]

    return Subject(name="litters", ring=ring)


def breaks_as_told():
    """Has the bugs that the file `bugs` names, all under one rule."""
    bugs = Path("bugs").read_text().split()

    def ring(setup, modules, bench):
        def layer(states):
            if "large" in bugs and setup.modules > 6:
                raise IndexError("too many modules")
            if "deep" in bugs and setup.prefetch_step == 4:
                raise KeyError("no such slot")
            return states

        return [*modules, layer]

    return Subject(name="misbehaving:breaks_as_told", ring=ring, vllm_version=bugs[0])


def has_a_control_that_blocks():
    """The subject is correct. Its control hangs in the round trip of priority scheduling."""
    correct = load_subject("reference", None)

    def engine(setup, bench):
        if setup.priority:
            _block_natively()
        return correct.engine(setup, bench)

    control = dataclasses.replace(correct, engine=engine)
    return dataclasses.replace(correct, name="correct", control=lambda: control)
