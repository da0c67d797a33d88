"""Prefetch rings that go wrong in the ways that only a supervising process survives."""

import _thread
import contextlib
import ctypes
import os
import threading
from pathlib import Path

import torch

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
