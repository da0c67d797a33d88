"""Holds on real streams and threads, and the deadline that keeps them from hanging a subject."""

import threading
import time
from collections.abc import Callable
from typing import Any

from kvconform.trace import Role
from kvconform_adapters.devices.gates import Gates

_DEADLINE_SECONDS = 0.1
_LOOK_EVERY_SECONDS = 0.01


class Holds:
    """A correct subject waits for held work, so a call that takes too long has the holds lifted
    for its remainder: the threads first, and then the streams."""

    def __init__(self, gates: Gates, prepare_thread: Callable[[], Any]) -> None:
        self.gates = gates
        self._met: dict[Role, bool] = {}
        self._threads_may_run = threading.Event()
        self._threads_may_run.set()
        self._call_began: float | None = None
        self._closing = threading.Event()
        self._prepare_thread = prepare_thread
        self._watcher = threading.Thread(target=self._watch, name="kvconform deadline", daemon=True)
        self._watcher.start()

    def hold(self, role: Role) -> None:
        self._met[role] = False
        self._apply_thread_hold()

    def release(self, role: Role) -> bool:
        was_met = self._met.pop(role)
        self.gates.open(role)
        self._apply_thread_hold()
        return was_met

    def before_launch(self, stream: Any, *roles: Role | None) -> None:
        for role in roles:
            if role in self._met:
                self._met[role] = True
                self.gates.hold_back(stream, role)

    def before_background_call(self) -> None:
        if not self._threads_may_run.is_set():
            if "thread" in self._met:
                self._met["thread"] = True
            self._threads_may_run.wait()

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
        self._prepare_thread()
        while not self._closing.wait(_LOOK_EVERY_SECONDS):
            began = self._call_began
            waited = 0 if began is None else time.monotonic() - began
            if waited > _DEADLINE_SECONDS:
                self._threads_may_run.set()
            if waited > 2 * _DEADLINE_SECONDS:
                self.gates.open()

    def close(self) -> None:
        self._met.clear()
        self._threads_may_run.set()
        self.gates.open()
        self._closing.set()
        self._watcher.join()
