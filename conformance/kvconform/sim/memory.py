"""Which addresses are device memory and which are pinned, for copies made by raw pointer."""

import ctypes
import gc
import sys
from bisect import bisect_left, bisect_right, insort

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

    def end_of(self, address: int) -> int:
        return self._ends[self._starts[bisect_right(self._starts, address) - 1]]

    def is_just_past_one(self, address: int) -> bool:
        """Whether it is within a range, or at most that range's length past its end."""
        return any(s <= address < 2 * end - s for s, end in self._ends.items())

    def overlaps(self, start: int, size: int) -> bool:
        index = bisect_left(self._starts, start + size)
        return index > 0 and start < self._ends[self._starts[index - 1]]


def is_in_a_tensor(start: int, size: int) -> bool:
    """Slow, since it looks at every object."""
    with torch._C.DisableTorchFunction():
        tensors = (t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_sparse)
        storages = [tensor.untyped_storage() for tensor in tensors]
    return any(0 <= start - s.data_ptr() <= s.nbytes() - size for s in storages)
