"""Holds on real streams and threads, and the deadline that keeps them from hanging a subject."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvconform.trace import Role
from kvconform_adapters.devices.gates import Gate, Gates, closed
from kvconform_adapters.devices.threads import SubjectThreads

_DEADLINE_SECONDS = 1.0
# A launch blocks once its stream's queue is full. Some do so with the GIL in hand, and then no
# deadline could open the gate.
MAX_HELD_LAUNCHES = 800
_LOOK_EVERY_SECONDS = 0.01
_BLOCKED_SECONDS = 0.03


def open_all(gates: Iterable[Gate]) -> None:
    for gate in gates:
        gate.open()


class Holds:
    """A correct subject waits for held work, and a hold gives way to each wait that is seen.

    A call that takes too long for any other reason may be waiting too, or may just be slow. The
    holds are then lifted, and `lifted` says so, since the order that they were to force was not.
    """

    def __init__(
        self, gates: Gates, threads: SubjectThreads, prepare_thread: Callable[[], Any]
    ) -> None:
        self.lifted: dict[Role, str] = {}
        """Each with the reason."""
        self._gates, self._threads = gates, threads
        self._met: dict[Role, bool] = {}
        self._threads_may_run = threading.Event()
        self._threads_may_run.set()
        self._stopped: set[threading.Thread] = set()
        self._has_stopped_a_thread = False
        self._call_began: float | None = None
        self._blocked_since: float | None = None
        self._closing = threading.Event()
        self._prepare_thread = prepare_thread
        self._watcher = threading.Thread(target=self._watch, name="kvconform deadline", daemon=True)
        self._watcher.start()

    def hold(self, role: Role) -> None:
        self._met[role] = False
        self._has_stopped_a_thread &= role != "thread"
        self._apply_thread_hold()

    def release(self, role: Role) -> bool:
        was_met = self._met.pop(role) or (role == "thread" and self._has_stopped_a_thread)
        open_all(gate for gate in self._gates.all_closed() if gate.role == role)
        self._apply_thread_hold()
        return was_met

    def lift(self, gates: Iterable[Gate], reason: str) -> None:
        for gate in closed(gates):
            self.lifted.setdefault(gate.role, reason)
            gate.open()

    def before_launch(self, stream: Any, count: int, *roles: Role | None) -> None:
        """`count` entries are about to go into the stream's queue."""
        for role in roles:
            if role in self._met:
                self._met[role] = True
                self._gates.hold_back(stream, role)
        if self._gates.note_launches(stream, count) > MAX_HELD_LAUNCHES:
            reason = f"more than {MAX_HELD_LAUNCHES} launches queued up on one stream"
            self.lift(self._gates.before(stream), reason)

    def before_background_call(self) -> None:
        if not self._threads_may_run.is_set():
            self._has_stopped_a_thread = True
            self._stopped.add(threading.current_thread())
            self._threads_may_run.wait()
            self._stopped.discard(threading.current_thread())

    @contextlib.contextmanager
    def engine_waiting_for_threads(self) -> Iterator[None]:
        self._blocked_since = time.monotonic()
        self._threads_may_run.set()
        try:
            yield
        finally:
            self._blocked_since = None
            self._apply_thread_hold()

    def begin_call(self) -> None:
        self._call_began = time.monotonic()

    def end_call(self) -> None:
        self._call_began = None
        self._apply_thread_hold()

    def _apply_thread_hold(self) -> None:
        if "thread" in self._met:
            self._threads_may_run.clear()
        else:
            self._threads_may_run.set()

    def _watch(self) -> None:
        """It takes no lock, since the engine's thread may be stuck with any of them."""
        self._prepare_thread()
        while not self._closing.wait(_LOOK_EVERY_SECONDS):
            if _seconds_since(self._blocked_since) > _BLOCKED_SECONDS and not self._threads.busy():
                open_all(self._threads.awaited_gates())
            waited = _seconds_since(self._call_began)
            reason = f"a call took over {_DEADLINE_SECONDS:g} s without a wait that could be seen"
            if waited > _DEADLINE_SECONDS and self._stopped and not self._threads_may_run.is_set():
                self.lifted.setdefault("thread", reason)
                self._threads_may_run.set()
            elif waited > _DEADLINE_SECONDS + _BLOCKED_SECONDS:  # the threads did not end it
                self.lift(self._gates.all_closed(), reason)

    def close(self) -> None:
        self._met.clear()
        self._threads_may_run.set()
        open_all(self._gates.all_closed())
        self._closing.set()
        self._watcher.join()


def _seconds_since(moment: float | None) -> float:
    return 0 if moment is None else time.monotonic() - moment
