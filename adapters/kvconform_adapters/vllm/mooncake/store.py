"""Mooncake's store client, with the objects kept in this process and never evicted."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import STREAM_POOL, DeviceError, active

# Mooncake's own codes.
_OK, _SHORT_BUFFER, _NOT_FOUND, _TRANSFER_FAILED = 0, -600, -704, -800
# A network card reads and writes device memory in no order with the device's kernels. So does a
# stream that nothing else can name, which a case can also hold as it holds any store or load.
_PUT_STREAM, _GET_STREAM = STREAM_POOL.stop, STREAM_POOL.stop + 1

Buffers = Sequence[Sequence[int]]
"""For each key, a number for each of the pieces that make up its object."""


@dataclass
class ReplicateConfig:
    replica_num: int = 1
    preferred_segment: str = ""
    group_ids: list[str] | None = None


def _pieces(stored: ctypes.Array[ctypes.c_char], sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=ctypes.addressof(stored)))[:-1]


class EmbeddedStore:
    def __init__(self) -> None:
        self._simulation = active()
        self._objects: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self._gets = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"MooncakeDistributedStore.{name}")

    def setup(self, *settings: Any, **more: Any) -> int:
        return _OK

    def register_buffer(self, address: int, size: int) -> int:
        return _OK

    def unregister_buffer(self, address: int) -> int:
        return _OK

    def close(self) -> int:
        return _OK

    def remove_all(self, force: bool = False) -> int:
        removed = len(self._objects)
        self._objects.clear()
        return removed

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        self._simulation.scheduler.point()
        return [int(key in self._objects) for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], addresses: Buffers, sizes: Buffers, config: Any = None
    ) -> list[int]:
        written = {}
        for key, origins, lengths in zip(keys, addresses, sizes, strict=True):
            if key not in self._objects and key not in written:  # the first value stays
                written[key] = stored = ctypes.create_string_buffer(sum(lengths))
                self._simulation.kept.append(stored)
                self._simulation.copy(origins, _pieces(stored, lengths), lengths, _PUT_STREAM)
        self._wait_for(_PUT_STREAM)
        self._objects = written | self._objects
        return [_OK] * len(keys)

    def batch_get_into_multi_buffers(
        self, keys: Sequence[str], addresses: Buffers, sizes: Buffers
    ) -> list[int]:
        # An injected fault hits the first copy, so each batch starts at a different key.
        self._gets += 1
        order = [(index - self._gets) % len(keys) for index in range(len(keys))]
        results = {i: self._get(keys[i], addresses[i], sizes[i]) for i in order}
        self._wait_for(_GET_STREAM)
        return [results[index] for index in range(len(keys))]

    def _get(self, key: str, targets: Sequence[int], lengths: Sequence[int]) -> int:
        stored = self._objects.get(key)
        if stored is None:
            return _NOT_FOUND
        if sum(lengths) < len(stored):
            return _SHORT_BUFFER
        if sum(lengths) > len(stored):
            raise self._simulation.refuse("a Mooncake get into buffers larger than the object")
        try:
            self._simulation.copy(_pieces(stored, lengths), targets, lengths, _GET_STREAM)
        except DeviceError:
            return _TRANSFER_FAILED
        return len(stored)

    def _wait_for(self, stream: int) -> None:
        self._simulation.synchronize(self._simulation.record(stream))
