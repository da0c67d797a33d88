"""Reads and writes device memory by address, in stream order and without ever waiting."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch

from kvconform.trace import Span

_CHUNK_BYTES = 1 << 24
_ALIGNMENT = 16
# Ranges that lie this close are read by one copy, since a held stream has room for only so many.
_MAX_GAP_BYTES = 1 << 12
# Past the hook that traces the subject's copies.
_copy = torch.ops.aten.copy_


class PinnedArena:
    """Pinned memory for one example at a time. Allocating more may wait for the whole device, so
    the first chunk is there before any gate closes, and all are kept."""

    def __init__(self) -> None:
        self._chunks = [self._allocate(_CHUNK_BYTES)]
        self.reset()

    @staticmethod
    def _allocate(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def reset(self) -> None:
        """Only while the device is idle: a held stream may get to its bytes at any time."""
        self._chunk, self._used = 0, 0

    def take(self, size: int) -> torch.Tensor:
        while self._used + size > len(self._chunks[self._chunk]):
            self._chunk, self._used = self._chunk + 1, 0
            if self._chunk == len(self._chunks):
                self._chunks.append(self._allocate(max(size, _CHUNK_BYTES)))
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._chunks[self._chunk][start : start + size]


class Snapshot(NamedTuple):
    """Pinned memory that holds a device range once the stream has got that far."""

    address: int
    size: int
    host_address: int


class DeviceMemory:
    """Only plain copies are used. A kernel's first launch may load its module, and that waits for
    the whole device, including the streams behind a gate."""

    def __init__(self, device: torch.device, arena: PinnedArena) -> None:
        self._device, self._arena = device, arena
        self._storages: dict[Span, torch.Tensor] = {}

    def expose(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if span not in self._storages:
            as_bytes = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            self._storages[span] = as_bytes

    def storage_of(self, start: int, end: int) -> Span | None:
        return next((s for s in list(self._storages) if s[0] <= start and end <= s[1]), None)

    def _view(self, address: int, size: int) -> torch.Tensor:
        span = self.storage_of(address, address + size)
        assert span, "the tensor was never exposed"
        return self._storages[span][address - span[0] : address - span[0] + size]

    def write(self, address: int, data: bytes) -> None:
        staged = self._arena.take(len(data))
        ctypes.memmove(staged.data_ptr(), data, len(data))
        _copy(self._view(address, len(data)), staged, True)

    def move(self, origin: int, target: int, size: int) -> None:
        _copy(self._view(target, size), self._view(origin, size), True)

    def covering(self, spans: Sequence[Span]) -> list[Span]:
        """A few ranges that hold all those of `spans` that lie in exposed tensors."""
        ranges: list[Span] = []
        for start, end in sorted(span for span in spans if self.storage_of(*span)):
            is_near = ranges and start - ranges[-1][1] <= _MAX_GAP_BYTES
            if is_near and self.storage_of(ranges[-1][0], end):
                ranges[-1] = ranges[-1][0], max(end, ranges[-1][1])
            else:
                ranges.append((start, end))
        return ranges

    def snapshots(self, ranges: Sequence[Span]) -> list[Snapshot]:
        snapshots = []
        for start, end in ranges:
            buffer = self._arena.take(end - start)
            _copy(buffer, self._view(start, end - start), True)
            snapshots.append(Snapshot(start, end - start, buffer.data_ptr()))
        return snapshots


def read(snapshots: Sequence[Snapshot], start: int, end: int) -> bytes | None:
    """None unless one of them holds that whole range."""
    for snapshot in snapshots:
        if snapshot.address <= start and end <= snapshot.address + snapshot.size:
            return ctypes.string_at(snapshot.host_address + start - snapshot.address, end - start)
    return None


def seen_from_the_device(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Unified addressing: a device tensor over the same bytes."""
    as_bytes = {"shape": (pinned.nbytes,), "typestr": "|u1", "data": (pinned.data_ptr(), False)}
    array = SimpleNamespace(__cuda_array_interface__=as_bytes | {"version": 2}, owner=pinned)
    return torch.as_tensor(array, device=device).view(pinned.dtype).view(pinned.shape)
