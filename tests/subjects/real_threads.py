"""The simulator's streams and tensors without its scheduler.

Threads and time are real, Python switches between threads as often as it can, and a thread of the
device's own runs the streams meanwhile. As in a driver, one lock guards the streams' queues.
"""

import _thread
import functools
import importlib
import sys
import threading
import time
from types import SimpleNamespace

from kvconform.sim import cuda, simulation, tensors, threads
from kvconform.sim.device import SimSession
from kvconform.sim.modes import intercepting

_DRIVER = threading.RLock()
_LOCKED = ("new_stream_handle", "stream", "record", "wait", "launch", "run_on_host")


class _Unscheduled:
    def __init__(self, schedule, engine_stream_handle, join):
        self.streams = []
        self._tasks = threading.local()
        self._is_closed = False
        self.current.stream_handle = engine_stream_handle
        _thread.start_new_thread(self._run_streams, ())

    @property
    def current(self):
        fresh = SimpleNamespace(name="thread", stream_handle=simulation.DEFAULT_STREAM, rank=0)
        return vars(self._tasks).setdefault("task", fresh)

    def _run_streams(self):
        while not self._is_closed:
            with _DRIVER:
                ready = [stream for stream in self.streams if stream.ready()]
                for stream in ready:
                    stream.step()
            time.sleep(0 if ready else 1e-4)

    def point(self):
        pass

    polled_in_vain = point

    def block(self, until, timeout=None, stream=None):
        while not until():
            time.sleep(1e-4)
        with _DRIVER:  # an operation counts as done from when it begins
            return True

    def close(self):
        self._is_closed = True


def _locked(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        with _DRIVER:
            return method(*args, **kwargs)

    return call


def _start_within_the_simulation(start, thread):
    run, current = thread.run, simulation.local.simulation

    def run_within():
        with threads.simulated_by(current), intercepting():
            run()

    thread.run = run_within if current else run
    start(thread)


class ThreadedSimulator:
    def __init__(self):
        sys.modules["triton"] = None
        importlib.import_module("torch._dynamo")
        cuda.install()
        tensors.install("cuda")
        simulation.Scheduler = _Unscheduled
        for name in (*_LOCKED, "query"):
            setattr(simulation.Simulation, name, _locked(getattr(simulation.Simulation, name)))
        start = threading.Thread.start
        threading.Thread.start = lambda thread: _start_within_the_simulation(start, thread)
        sys.setswitchinterval(1e-5)

    def session(self, trace, schedule):
        return SimSession(trace, schedule)
