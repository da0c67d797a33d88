"""Which addresses are device memory and which are pinned, for copies made by raw pointer."""

import ctypes
import gc
import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Sequence

import torch

_everything = (ctypes.c_ubyte * (sys.maxsize // 2)).from_address(0)
MEMORY = memoryview(_everything).cast("B")
"""This process's memory, by address. Slicing it is several times faster than a ctypes call."""


class AddressRanges:
    """Ranges that do not overlap."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}

    def add(self, start: int, size: int) -> None:
        if start not in self._ends:
            insort(self._starts, start)
        self._ends[start] = start + size

    def remove(self, start: int) -> bool:
        if self._ends.pop(start, None) is None:
            return False
        self._starts.remove(start)
        return True

    def covers(self, start: int, size: int = 1) -> bool:
        index = bisect_right(self._starts, start)
        return index > 0 and start + size <= self._ends[self._starts[index - 1]]

    def covers_any(self, addresses: Iterable[int]) -> bool:
        ordered = sorted(addresses)
        return any(
            bisect_left(ordered, start) < bisect_left(ordered, end)
            for start, end in self._ends.items()
        )

    def start_of(self, address: int) -> int:
        return self._starts[bisect_right(self._starts, address) - 1]

    def end_of(self, address: int) -> int:
        return self._ends[self.start_of(address)]

    def overlaps(self, start: int, size: int) -> bool:
        index = bisect_left(self._starts, start + size)
        return index > 0 and start < self._ends[self._starts[index - 1]]


class PinnedMemory(AddressRanges):
    def __init__(self, current_rank: Callable[[], int]) -> None:
        super().__init__()
        self._current_rank = current_rank
        self._registrars: dict[int, int] = {}
        """The rank that registered each range. What the allocator pinned may go to any."""
        self._of_an_ended_process: set[int] = set()
        self._sites: set[object] = set()

    def note_a_restart(self) -> None:
        self._of_an_ended_process = set(self._registrars)

    def register(self, start: int, size: int) -> bool:
        """Unless it is pinned already. What an earlier engine never unregistered would have gone
        with its process, and its addresses may be in new hands."""
        for old in list(self._of_an_ended_process):
            if old < start + size and start < self._ends[old]:
                self.remove(old)
        if self.overlaps(start, size):
            return False
        self.add(start, size)
        self._registrars[start] = self._current_rank()
        return True

    def remove(self, start: int) -> bool:
        self._registrars.pop(start, None)
        self._of_an_ended_process.discard(start)
        return super().remove(start)

    def _is_own(self, start: int) -> bool:
        rank = self._current_rank()
        return self._registrars.get(start, rank) == rank

    def is_overrun(self, batch: Sequence[tuple[int, int]], site: object) -> bool:
        """Pageable memory has no bounds that are known here. But if a line that copies with its
        rank's pinned memory names an address just past that, its index is too high, unless the
        whole batch has gone over to some tensor that lies there."""
        outside = [
            (address, size)
            for address, size in batch
            if not (self.covers(address, size) and self._is_own(self.start_of(address)))
        ]
        if is_mixed := len(outside) < len(batch):
            self._sites.add(site)
        return site in self._sites and any(
            any(s <= address < 2 * end - s for s, end in self._ends.items() if self._is_own(s))
            and (is_mixed or self.covers(address) or not _is_in_a_tensor(address, size))
            for address, size in outside
        )


def _is_in_a_tensor(start: int, size: int) -> bool:
    """Slow, since it looks at every object."""
    with torch._C.DisableTorchFunction():
        tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_sparse)
        storages = [tensor.untyped_storage() for tensor in tensors]
    return any(0 <= start - s.data_ptr() <= s.nbytes() - size for s in storages)
