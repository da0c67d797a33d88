"""Reads and writes device memory by address, in stream order and without ever waiting."""

import ctypes
from dataclasses import dataclass

import torch

_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 16
# Past the hook that traces the subject's copies.
_copy = torch.ops.aten.copy_


@dataclass(frozen=True)
class Snapshot:
    """Pinned memory that holds a device range once the stream has got that far."""

    address: int
    buffer: torch.Tensor

    def read(self) -> bytes:
        return ctypes.string_at(self.buffer.data_ptr(), self.buffer.numel())


class DeviceMemory:
    """Only plain copies are used. A kernel's first launch may load its module, and that waits for
    the whole device, including the streams behind a gate."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[int, torch.Tensor] = {}
        self._chunks: list[torch.Tensor] = []
        self._used = 0
        self.pinned(0)  # allocating pinned memory may also wait, so begin before any gate closes

    def expose(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            as_bytes = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            self._storages[storage.data_ptr()] = as_bytes

    def view(self, address: int, size: int) -> torch.Tensor | None:
        for start, storage in list(self._storages.items()):
            if start <= address and address + size <= start + storage.numel():
                return storage[address - start : address - start + size]
        return None

    def pinned(self, size: int) -> torch.Tensor:
        """Never reused within an example, since a held stream may get to it at any time."""
        if not self._chunks or self._used + size > self._chunks[-1].numel():
            self._chunks.append(
                torch.empty(max(size, _CHUNK_BYTES), dtype=torch.uint8, pin_memory=True)
            )
            self._used = 0
        start, self._used = self._used, self._used + -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._chunks[-1][start : start + size]

    def write(self, address: int, data: bytes) -> None:
        staged = self.pinned(len(data))
        ctypes.memmove(staged.data_ptr(), data, len(data))
        _copy(self.view(address, len(data)), staged, True)

    def move(self, origin: int, target: int, size: int) -> None:
        _copy(self.view(target, size), self.view(origin, size), True)

    def snapshot(self, address: int, size: int) -> Snapshot | None:
        """None unless the range lies in an exposed tensor."""
        if (view := self.view(address, size)) is None:
            return None
        snapshot = Snapshot(address, self.pinned(size))
        _copy(snapshot.buffer, view, True)
        return snapshot
