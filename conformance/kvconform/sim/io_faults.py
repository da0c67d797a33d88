"""Errors beneath the subject, in its device copies, its files and its sockets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.core import source
from kvconform.trace import IoKind, Span

if TYPE_CHECKING:
    from kvconform.sim.scheduler import Scheduler

_IN_WORDS = {
    "load": "a copy to the device",
    "store": "a copy from the device",
    "file_read": "a read of a file",
    "file_write": "a write to a file",
    "socket": "a send on a socket",
}


class IoFaults:
    def __init__(self, events: trace.Trace, scheduler: "Scheduler") -> None:
        self._trace, self._scheduler = events, scheduler
        self.in_use: set[IoKind] = set()
        """The kinds of I/O that the subject has done so far."""
        self.calls_to_spare: dict[IoKind, int] = {}
        """For each kind of which one call is to fail, how many come before that one."""
        self.outage: IoKind | None = None
        self.next_failed_load_lasts = False
        self._unreadable: list[int] = []
        """Host addresses from which every load fails, until something is stored there."""

    def fails(self, kind: IoKind) -> bool:
        """Asked once for each call. A thread that outlives examples is spared, since the next
        example would hang without it."""
        self.in_use.add(kind)
        if not (kind == self.outage or kind in self.calls_to_spare):
            return False
        if self._scheduler.current.is_shared or not source.caller():
            return False
        if kind != self.outage:
            self.calls_to_spare[kind] -= 1
            if self.calls_to_spare[kind] >= 0:
                return False
            del self.calls_to_spare[kind]
        self._trace.emit(
            trace.IoFailed(f"{_IN_WORDS[kind]} failed", kind in ("store", "file_write"))
        )
        return True

    def note_failed_load(self, sources: Sequence[Span]) -> None:
        if self.next_failed_load_lasts:
            self.next_failed_load_lasts = False
            self._unreadable.append(sources[0][0])

    @property
    def has_unreadable_memory(self) -> bool:
        return bool(self._unreadable)

    def is_unreadable(self, spans: Sequence[Span]) -> bool:
        return any(start <= bad < end for bad in self._unreadable for start, end in spans)

    def note_written(self, spans: Sequence[Span]) -> None:
        self._unreadable = [a for a in self._unreadable if not any(s <= a < e for s, e in spans)]
