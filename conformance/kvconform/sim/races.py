"""A vector-clock race detector over exact byte ranges."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from kvconform.trace import Operation, Span

Clock = dict[int, int]
"""For each actor (a stream, or the host), how many of its operations are known to be over."""


def merge(into: Clock, other: Clock) -> None:
    for actor, tick in other.items():
        if into.get(actor, 0) < tick:
            into[actor] = tick


@dataclass(slots=True)
class Touch:
    operation: Operation
    actor: int
    tick: int
    writes: bool
    changes: bool
    """False for a read, and for a write of the bytes that were there already."""


class RaceDetector:
    """Keeps, for each run of bytes, the last write that changed it, and what has touched it since.

    Accesses must arrive in an order that the device could have executed. Which of those orders
    it is does not matter: two accesses race when neither one's clock covers the other.
    """

    def __init__(self) -> None:
        self._starts = [0]
        self._writes: list[tuple[Touch, ...]] = [()]
        """The write that changed it, then each other actor's first write of the same bytes."""
        self._reads: list[dict[int, Touch]] = [{}]
        """What a change must wait for: each actor's last read, and under `~actor` its rewrite."""

    def _split(self, address: int) -> int:
        index = bisect_right(self._starts, address)
        if self._starts[index - 1] == address:
            return index - 1
        self._starts.insert(index, address)
        self._writes.insert(index, self._writes[index - 1])
        self._reads.insert(index, self._reads[index - 1].copy())
        return index

    def read(self, touch: Touch, clock: Clock, spans: Iterable[Span]) -> list[tuple[Touch, int]]:
        """Note a read. Returns each access that it races with, and where."""
        rivals = []
        starts, writes, reads, actor = self._starts, self._writes, self._reads, touch.actor
        for start, end in spans:
            index = bisect_right(starts, start) - 1
            # Attention reads the same pages in every step, so they are mostly runs already.
            is_one_run = starts[index : index + 2] == [start, end]
            for run in (index,) if is_one_run else range(self._split(start), self._split(end)):
                for write in writes[run]:  # after any one of them, the bytes are there
                    if write.tick <= clock.get(write.actor, 0) or not writes[run][0].changes:
                        break
                else:
                    rivals += [(write, starts[run]) for write in writes[run][:1]]
                reads[run][actor] = touch
        return rivals

    def write(self, touch: Touch, clock: Clock, start: int, end: int) -> list[tuple[Touch, int]]:
        """Note a write. Returns each access that it races with, and where."""
        first, last = self._split(start), self._split(end)
        if not touch.changes:
            self._rewrite(touch, range(first, last))
            return []
        rivals = []
        for index in range(first, last):
            for earlier in (*self._writes[index][:1], *self._reads[index].values()):
                if earlier.tick > clock.get(earlier.actor, 0):
                    rivals.append((earlier, self._starts[index]))
        self._starts[first:last] = [start]
        self._writes[first:last] = [(touch,)]
        self._reads[first:last] = [{}]
        return rivals

    def _rewrite(self, touch: Touch, runs: range) -> None:
        """Writing the same bytes is harmless in any order, and vLLM does it on purpose: after a hit
        on a whole prompt it recomputes the last token. But it undoes no race that was there."""
        for run in runs:
            if all(write.actor != touch.actor for write in self._writes[run]):
                self._writes[run] += (touch,)
            self._reads[run][~touch.actor] = touch

    def last_writer(self, address: int) -> Operation | None:
        writes = self._writes[bisect_right(self._starts, address) - 1]
        return writes[-1].operation if writes else None
