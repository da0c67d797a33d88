"""A stream's queue of pending work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

from kvconform.sim.races import Clock, merge
from kvconform.trace import Role


class Mark(NamedTuple):
    """What recording an event captures: everything on a stream up to that call."""

    stream: StreamQueue
    position: int
    clock: Clock
    recorded_at: int

    def reached(self) -> bool:
        return self.stream.done >= self.position


class _Work(NamedTuple):
    execute: Callable[[], None]
    roles: tuple[Role, ...]


class _Gate(NamedTuple):
    reached: Callable[[], bool]


class StreamQueue:
    def __init__(self, name: str, actor: int) -> None:
        self.name = name
        self.actor = actor
        self.clock: Clock = {}
        self.issued = 0
        self.done = 0
        self.last_wait: Mark | None = None
        self._records: deque[Mark] = deque()
        self._passes_holds_until = 0
        self._entries: deque[_Work | Mark | _Gate] = deque()

    def next_clock(self, host: Clock) -> Clock:
        """The clock of the operation that is about to be pushed."""
        merge(self.clock, host)
        self.clock[self.actor] = self.issued + 1
        return self.clock.copy()

    def push(self, execute: Callable[[], None], roles: tuple[Role, ...]) -> None:
        self.issued += 1
        self._entries.append(_Work(execute, roles))

    def mark(self, host: Clock, now: int) -> Mark:
        merge(self.clock, host)
        self._records.append(mark := Mark(self, self.issued, self.clock.copy(), now))
        self.next_record()
        return mark

    def next_record(self) -> Mark | None:
        """The first recorded event that the stream has not reached."""
        while self._records and self._records[0].reached():
            self._records.popleft()
        return self._records[0] if self._records else None

    def let_one_transfer_pass(self) -> None:
        record = self.next_record()
        self._passes_holds_until = record.position if record else self.done + 1

    def wait(self, mark: Mark) -> None:
        merge(self.clock, mark.clock)
        self.last_wait = mark
        if not mark.reached():
            self.issued += 1
            self._entries.append(mark)

    def gate(self, is_open: Callable[[], bool]) -> None:
        self.issued += 1
        self._entries.append(_Gate(is_open))

    def ready(self) -> bool:
        if not self._entries:
            return False
        head = self._entries[0]
        return isinstance(head, _Work) or head.reached()

    def roles(self) -> tuple[Role, ...]:
        """The holds that would stop the next entry."""
        head = self._entries[0]
        is_held = isinstance(head, _Work) and self.done >= self._passes_holds_until
        return cast(_Work, head).roles if is_held else ()

    def bottleneck(self) -> StreamQueue | None:
        """The stream that has to move for this one to get further."""
        if not self._entries:
            return None
        head = self._entries[0]
        if isinstance(head, _Work) or head.reached():
            return self
        return head.stream.bottleneck() if isinstance(head, Mark) else None

    def step(self) -> None:
        entry = self._entries.popleft()
        self.done += 1
        if isinstance(entry, _Work):
            entry.execute()
