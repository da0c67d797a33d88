"""What lies beneath `UMBPStoreConnector`: MORI's client, with its objects in this process.

MORI needs an AMD GPU, so unlike the other stand-ins this one is not tested against the real thing.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from kvconform.core import source
from kvconform.protocols import Bench, StoreFaults
from kvconform.sim.device import SimSession
from kvconform.sim.libraries import Library, unmodelled
from kvconform.sim.simulation import NETWORK_STREAMS, DeviceError, active
from kvconform.trace import CopyFailed

source.look_through(__name__)

Ranges = Sequence[Sequence[int]]
"""For each key, a number for each range of its object."""
_PUTS, _GETS = NETWORK_STREAMS[-2:]


class Pools:
    """The objects of each client in one example. MORI evicts from them in the background."""

    def __init__(self) -> None:
        self.objects: list[dict[str, ctypes.Array[ctypes.c_char]]] = []
        self.faults = StoreFaults(self._evict, self._damage, fail_next_put=False)
        self.unreadable: set[str] = set()

    def _damage(self, every: int) -> int:
        self.unreadable.update(
            victims := [key for pool in self.objects for key in list(pool)[::-every]]
        )
        return len(victims)

    def _evict(self, every: int) -> int:
        victims = [(pool, key) for pool in self.objects for key in list(pool)[::-every]]
        for pool, key in victims:
            del pool[key]
            self.unreadable.discard(key)
        return len(victims)


class Client:
    """Its copies keep no order with the device's kernels, and are done when a call returns."""

    def __init__(self, pools: Pools, config: Any) -> None:
        self._simulation, self._faults = active(), pools.faults
        self._objects: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self._unreadable = pools.unreadable
        pools.objects.append(self._objects)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"UMBPClient.{name}")

    def _succeed(self, *arguments: Any) -> bool:
        return True

    register_memory = deregister_memory = flush = close = _succeed

    def clear(self) -> bool:
        self._unreadable.difference_update(self._objects)
        self._objects.clear()
        return True

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        return [key in self._objects for key in keys]

    def batch_put_ranges_from_ptr(
        self, keys: Sequence[str], totals: Sequence[int], origins: Ranges, sizes: Ranges, at: Ranges
    ) -> list[bool]:
        written, results = {}, [True] * len(keys)
        for index, key in enumerate(keys):
            if key not in self._objects and self._faults.fail_next_put:
                self._faults.fail_next_put = results[index] = False
            elif key not in self._objects:
                written[key] = stored = ctypes.create_string_buffer(totals[index])
                self._simulation.kept.append(stored)
                targets = [ctypes.addressof(stored) + offset for offset in at[index]]
                self._simulation.copy(origins[index], targets, sizes[index], _PUTS)
        self._simulation.synchronize(self._simulation.record(_PUTS))
        self._objects |= written | self._objects
        return results

    def batch_get_ranges_into_ptr(
        self, keys: Sequence[str], targets: Ranges, sizes: Ranges, at: Ranges
    ) -> list[bool]:
        results = [self._get(*each) for each in zip(keys, targets, sizes, at, strict=True)]
        self._simulation.synchronize(self._simulation.record(_GETS))
        return results

    def _get(
        self, key: str, targets: Sequence[int], sizes: Sequence[int], at: Sequence[int]
    ) -> bool:
        stored = None if key in self._unreadable else self._objects.get(key)
        if stored is None or any(a + n > len(stored) for a, n in zip(at, sizes, strict=True)):
            spans = [(start, start + size) for start, size in zip(targets, sizes, strict=True)]
            self._simulation.trace.emit(CopyFailed(spans))
            return False
        try:
            self._simulation.copy([ctypes.addressof(stored) + a for a in at], targets, sizes, _GETS)
        except DeviceError:
            return False
        return True


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    if not isinstance(bench.device, SimSession):
        raise bench.device.refuse("MORI's embedded client on a real device")
    if "mori" not in bench.kept:
        bench.kept["mori"] = Pools()
        bench.stores.append(bench.kept["mori"].faults)
    library = Library(
        "mori.cpp",
        UMBPClient=functools.partial(Client, bench.kept["mori"]),
        UMBPConfig=lambda: SimpleNamespace(dram=SimpleNamespace(low_watermark=0, high_watermark=1)),
        MemoryLocationType=SimpleNamespace(CPU=0, GPU=1),
    )
    sys.modules.update({"mori": Library("mori", cpp=library), "mori.cpp": library})
    yield
