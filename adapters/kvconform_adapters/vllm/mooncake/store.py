"""Mooncake's store client, with the objects kept in this process."""

import contextlib
import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvconform.protocols import StoreFaults
from kvconform.sim.libraries import unmodelled
from kvconform.sim.memory import AddressRanges
from kvconform.sim.simulation import NETWORK_STREAMS, DeviceError, active
from kvconform.trace import CopyFailed, MemoryReleased
from kvconform_adapters.vllm.network import Network

# Mooncake's own codes.
_OK, _NO_SPACE, _SHORT_BUFFER, _NOT_FOUND = 0, -200, -600, -704
_LEASE_EXPIRED, _TRANSFER_FAILED, _RPC_FAILED = -707, -800, -900

Buffers = Sequence[Sequence[int]]
"""For each key, a number for each of the pieces that make up its object."""


@dataclass
class ReplicateConfig:
    replica_num: int = 1
    preferred_segment: str = ""
    group_ids: list[str] | None = None


def _pieces(stored: ctypes.Array[ctypes.c_char], sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=ctypes.addressof(stored)))[:-1]


class Cluster:
    """What all the clients of one example share."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.faults = StoreFaults(self._evict, self._damage, fail_next_put=False)
        self.objects: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self.unreadable: set[str] = set()
        self.unanswered: set[str] = set()
        """Evicted keys, whose next lookup ends in an error. That is a number, and not zero."""
        self.streams = itertools.cycle(NETWORK_STREAMS)

    def _damage(self, every: int) -> int:
        self.unreadable.update(victims := list(self.objects)[::-every])
        return len(victims)

    def _evict(self, every: int) -> int:
        victims = list(self.objects)[::-every]
        for key in victims:
            del self.objects[key]
            self.unreadable.discard(key)
        self.unanswered.update(victims)
        return len(victims)


class Client:
    def __init__(self, cluster: Cluster) -> None:
        self._simulation = active()
        self._cluster, self._objects = cluster, cluster.objects
        # A network card reads and writes device memory in no order with the device's kernels. So
        # does a stream that nothing else can name, which a case can hold like any store or load.
        self._put_stream, self._get_stream = next(cluster.streams), next(cluster.streams)
        self._gets = 0
        self._registered = AddressRanges()
        self._simulation.trace.listen(MemoryReleased, self._drop_registrations)

    def _drop_registrations(self, event: MemoryReleased) -> None:
        """After a sleep the cache has other physical pages, unknown to the network card."""
        for address in event.pages:
            if self._registered.covers(address):
                self._registered.remove(self._registered.start_of(address))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"MooncakeDistributedStore.{name}")

    def setup(self, *settings: Any, **more: Any) -> int:
        return _OK

    def register_buffer(self, address: int, size: int) -> int:
        self._registered.add(address, size)
        return _OK

    def unregister_buffer(self, address: int) -> int:
        self._registered.remove(address)
        return _OK

    def _reaches(self, addresses: Sequence[int], sizes: Sequence[int]) -> bool:
        """As over RDMA. Over TCP, Mooncake takes any address."""
        return all(map(self._registered.covers, addresses, sizes))

    def close(self) -> int:
        return _OK

    def remove_all(self, force: bool = False) -> int:
        removed = len(self._objects)
        self._objects.clear()
        self._cluster.unreadable.clear()
        return removed

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        self._simulation.scheduler.point()
        if not self._cluster.network.call():
            return [_RPC_FAILED] * len(keys)
        lost = self._cluster.unanswered.intersection(keys) - self._objects.keys()
        self._cluster.unanswered -= lost
        return [_RPC_FAILED if key in lost else int(key in self._objects) for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: Sequence[str], addresses: Buffers, sizes: Buffers, config: Any = None
    ) -> list[int]:
        if not self._cluster.network.call():
            return [_RPC_FAILED] * len(keys)
        written, results, faults = {}, [], self._cluster.faults
        for key, origins, lengths in zip(keys, addresses, sizes, strict=True):
            if not self._reaches(origins, lengths):
                results.append(_TRANSFER_FAILED)
                continue
            is_new = key not in self._objects and key not in written  # the first value stays
            fails = is_new and faults.fail_next_put
            results.append(_NO_SPACE if fails else _OK)
            if fails:
                faults.fail_next_put = False
            elif is_new:
                written[key] = stored = ctypes.create_string_buffer(sum(lengths))
                self._simulation.kept.append(stored)
                self._simulation.copy(origins, _pieces(stored, lengths), lengths, self._put_stream)
        self._wait_for(self._put_stream)
        self._objects.update({k: v for k, v in written.items() if k not in self._objects})
        return results

    def batch_get_into_multi_buffers(
        self, keys: Sequence[str], addresses: Buffers, sizes: Buffers
    ) -> list[int]:
        if not self._cluster.network.call():
            for targets, lengths in zip(addresses, sizes, strict=True):
                self._note_a_failed_get(targets, lengths)
            return [_RPC_FAILED] * len(keys)
        # An injected fault hits the first copy, so each batch starts at a different key.
        self._gets += 1
        order = [(index - self._gets) % len(keys) for index in range(len(keys))]
        results = {i: self._get(keys[i], addresses[i], sizes[i]) for i in order}
        self._wait_for(self._get_stream)
        return [results[index] for index in range(len(keys))]

    def _note_a_failed_get(self, targets: Sequence[int], lengths: Sequence[int]) -> None:
        spans = [(start, start + size) for start, size in zip(targets, lengths, strict=True)]
        self._simulation.trace.emit(CopyFailed(spans))

    def _get(self, key: str, targets: Sequence[int], lengths: Sequence[int]) -> int:
        stored = self._objects.get(key)
        if stored is None or key in self._cluster.unreadable:
            self._note_a_failed_get(targets, lengths)
            if stored is None:
                return _NOT_FOUND
            # A lease is checked after the bytes have landed, which may by then be anybody's.
            junk = ctypes.create_string_buffer(b"\x9b" * sum(lengths), sum(lengths))
            self._simulation.kept.append(junk)
            with contextlib.suppress(DeviceError):
                self._simulation.copy(_pieces(junk, lengths), targets, lengths, self._get_stream)
            return _LEASE_EXPIRED
        if not self._reaches(targets, lengths):
            return _TRANSFER_FAILED
        if sum(lengths) < len(stored):
            return _SHORT_BUFFER
        if sum(lengths) > len(stored):
            raise self._simulation.refuse("a Mooncake get into buffers larger than the object")
        try:
            self._simulation.copy(_pieces(stored, lengths), targets, lengths, self._get_stream)
        except DeviceError:
            return _TRANSFER_FAILED
        return len(stored)

    def _wait_for(self, stream: int) -> None:
        self._simulation.synchronize(self._simulation.record(stream))
