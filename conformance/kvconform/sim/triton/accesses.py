"""What a kernel reads and writes is known only by running it, so a run can be taken back."""

import threading
from collections.abc import Callable, Iterable

from kvconform.sim.memory import MEMORY
from kvconform.sim.simulation import DeviceError, Simulation
from kvconform.trace import Span

Bytes = list[tuple[int, bytes]]
"""Addresses, with what is or was there."""


class _Running(threading.local):
    accesses: "Accesses"


running = _Running()


def merged(spans: Iterable[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def spans_of(contents: Bytes) -> list[Span]:
    return merged((address, address + len(data)) for address, data in contents)


def contents_of(spans: Iterable[Span]) -> Bytes:
    return [(start, MEMORY[start:end].tobytes()) for start, end in spans]


def put_back(contents: Bytes) -> None:
    """Where they overlap, the earliest wins."""
    for address, data in reversed(contents):
        MEMORY[address : address + len(data)] = data


class Accesses:
    """Of one run of a kernel. A wild pointer raises before it is followed."""

    def __init__(self, simulation: Simulation, execute: Callable[[], None]) -> None:
        self._device, self._pinned = simulation.device_memory, simulation.pinned_memory
        self.read: Bytes = []
        self.overwritten: Bytes = []
        running.accesses = self
        try:
            execute()
        except BaseException:
            put_back(self.overwritten)
            raise

    def note(self, log: Bytes, start: int, end: int) -> bytes:
        if not (self._device.covers(start, end - start) or self._pinned.covers(start, end - start)):
            raise DeviceError("CUDA error: an illegal memory access was encountered")
        log.append((start, data := MEMORY[start:end].tobytes()))
        return data

    def note_each(self, log: Bytes, addresses: Iterable[int], size: int) -> None:
        for start, end in merged((address, address + size) for address in set(addresses)):
            self.note(log, start, end)

    def take_back(self) -> Bytes:
        """Returns what the kernel had written."""
        written = contents_of(spans_of(self.overwritten))
        put_back(self.overwritten)
        return written
