"""Puts Python's threads and clocks under the simulator's scheduler.

Only the lock, starting and joining, and time are replaced. The standard library builds
Condition, Event, Semaphore, queues, futures and executors from those, so they follow unchanged.
Outside an example every replacement behaves as the original does.
"""

import _thread
import concurrent.futures.thread
import contextlib
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kvconform.core import source
from kvconform.sim import switches
from kvconform.sim.modes import intercepting
from kvconform.sim.scheduler import Killed, Task
from kvconform.sim.simulation import DEFAULT_STREAM, Simulation, active, local

_real_start = threading.Thread.start
_real_join = threading.Thread.join
_real_is_alive = threading.Thread.is_alive
_real_sleep = time.sleep
_tasks: weakref.WeakKeyDictionary[threading.Thread, Task] = weakref.WeakKeyDictionary()

# Reading the clock takes time, so that a loop which only watches it still ends.
_CLOCK_READ_SECONDS = 1e-6
_CLOCK_ORIGINS = {"monotonic": 1000.0, "perf_counter": 1000.0, "time": 1.8e9}


class Lock:
    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._last_user: Task | None = None
        self._made_in = weakref.ref(local.simulation) if local.simulation else lambda: None

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        simulation = local.simulation
        if simulation is None:
            return self._lock.acquire(blocking, timeout)
        scheduler = simulation.scheduler
        # Only a lock that this example's threads share uses up a choice. Libraries take their
        # own locks on first use only, which would make a replay differ from the search.
        if self._made_in() is simulation:
            previous, self._last_user = self._last_user, scheduler.current
            if previous not in (None, scheduler.current):
                scheduler.point()
        if self._lock.acquire(False):
            return True
        if not blocking:
            scheduler.polled_in_vain()
            return False
        if sys._getframe(1).f_code is threading.Condition.wait.__code__:  # and not a mere mutex
            simulation.note_blocking("another thread")
        scheduler.wait_for_work(lambda: not self._lock.locked(), None if timeout < 0 else timeout)
        return self._lock.acquire(False)

    def release(self) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def _at_fork_reinit(self) -> None:
        self._lock = _thread.allocate_lock()

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


@contextlib.contextmanager
def simulated_by(simulation: Simulation | None) -> Iterator[None]:
    """Make the calling thread part of `simulation`, or of none."""
    outer, local.simulation = local.simulation, simulation
    try:
        yield
    finally:
        local.simulation = outer


def _start(thread: threading.Thread) -> None:
    simulation = local.simulation
    if simulation is None or thread.ident is not None:
        return _real_start(thread)
    scheduler, run, started_at = simulation.scheduler, thread.run, source.caller()
    # Python numbers unnamed threads per process, which would differ between replays.
    target = getattr(getattr(thread, "_target", None), "__name__", type(thread).__name__)
    unnamed = thread.name.startswith(("Thread-", "ThreadPoolExecutor-"))
    task = _tasks[thread] = Task(target if unnamed else thread.name, DEFAULT_STREAM)
    task.rank, task.engine_number = scheduler.current.rank, scheduler.current.engine_number
    # Python itself ends an executor's idle workers at exit.
    task.is_daemon = thread.daemon or target == "_worker"

    def run_in_turn() -> None:
        local.simulation = simulation  # until a later example adopts the thread
        try:
            scheduler.enter(task)
            switches.trace_this_thread(simulation)
            with intercepting():
                run()
        except (Killed, SystemExit):
            pass
        except BaseException as error:
            active().crashed(error, source.blame(error, started_at))
        finally:
            del thread.run
            last, local.simulation = active(), None
            last.scheduler.leave(task)

    thread.run = run_in_turn  # type: ignore[method-assign]
    with simulated_by(None):  # start() waits, in real time, for the new thread to come up
        _real_start(thread)
    task.ident = thread.ident or task.ident
    scheduler.background.append(task)
    switches.trace_this_thread(simulation)
    return scheduler.point()


def _join(thread: threading.Thread, timeout: float | None = None) -> None:
    task, simulation = _tasks.get(thread), local.simulation
    if task is None or simulation is None:
        return _real_join(thread, timeout)
    if task is simulation.scheduler.current:
        raise RuntimeError("cannot join current thread")
    if not task.finished:
        simulation.note_blocking("another thread")
        simulation.scheduler.block(lambda: task.finished, timeout)
    return None


def _is_alive(thread: threading.Thread) -> bool:
    task = _tasks.get(thread)
    if task is None:
        return _real_is_alive(thread)
    if local.simulation and not task.finished:
        local.simulation.scheduler.polled_in_vain()
    return not task.finished


def _sleep(seconds: float) -> None:
    if local.simulation and seconds > 0:
        local.simulation.note_blocking("a sleep")
    (local.simulation.scheduler.sleep if local.simulation else _real_sleep)(seconds)


def _virtual(real: Callable[[], Any], origin: float, nanoseconds: bool) -> Callable[[], Any]:
    def read() -> Any:
        if local.simulation is None:
            return real()
        scheduler = local.simulation.scheduler
        scheduler.now += _CLOCK_READ_SECONDS
        seconds = origin + scheduler.now
        return int(seconds * 1e9) if nanoseconds else seconds

    # A built-in is not bound when a class keeps it as an attribute, so neither may this be.
    return staticmethod(read)


def _forget_the_parents_threads() -> None:
    """A forked process has only the thread that forked it."""
    _tasks.clear()
    if simulation := local.simulation:
        scheduler = simulation.scheduler
        scheduler.background[:] = [t for t in scheduler.background if t is scheduler.current]


def install() -> None:
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
    for name, origin in _CLOCK_ORIGINS.items():
        setattr(time, name, _virtual(getattr(time, name), origin, nanoseconds=False))
        setattr(time, f"{name}_ns", _virtual(getattr(time, f"{name}_ns"), origin, nanoseconds=True))
    vars(time).update(sleep=_sleep)
    vars(threading).update(Lock=Lock, _allocate_lock=Lock, _CRLock=None, _time=time.monotonic)
    vars(queue).update(SimpleQueue=vars(queue)["_PySimpleQueue"], time=time.monotonic)
    vars(concurrent.futures.thread).update(_global_shutdown_lock=Lock())
    for name, method in (("start", _start), ("join", _join), ("is_alive", _is_alive)):
        setattr(threading.Thread, name, method)
