"""Gates stop a stream until the host opens them, and this keeps track of what is behind which."""

import contextlib
import ctypes
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from kvconform.trace import Role

Opener = Callable[[], None]
_WAIT_UNTIL_AT_LEAST = 0
# Only ROCm's development package has the name without a number.
_HIP_LIBRARIES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")


def _hip_runtime() -> ctypes.CDLL:
    for name in _HIP_LIBRARIES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise OSError(f"found none of {', '.join(_HIP_LIBRARIES)}")


def close_cuda_gate(stream: Any, word_address: int) -> Opener:
    """The stream waits for a word of pinned memory, so a plain store opens it: no kernel has to
    be compiled, and nothing on the device is needed to let the device go on."""
    word = ctypes.c_uint32.from_address(word_address)
    word.value = 0
    stream.query()  # gives a new thread its context, which the driver's own calls do not
    arguments: list[Any] = [ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p(word_address), 1]
    if torch.version.hip:
        wait = _hip_runtime().hipStreamWaitValue32
        status = wait(*arguments, _WAIT_UNTIL_AT_LEAST, ctypes.c_uint32(0xFFFF_FFFF))
    else:
        status = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(
            *arguments, _WAIT_UNTIL_AT_LEAST
        )
    if status:
        raise OSError(f"the driver cannot make a stream wait for a value (error {status})")
    return lambda: setattr(word, "value", 1)


def close_npu_gate(stream: Any, idle_stream: Any) -> Opener:
    """Unlike an ordinary event, an external one may be waited for before it is recorded."""
    event = torch.get_device_module("npu").ExternalEvent()
    event.wait(stream)
    return lambda: event.record(idle_stream)


@dataclass(eq=False)
class Gate:
    role: Role
    opener: Opener
    is_closed: bool = True
    has_record_behind: bool = False
    launches_behind: Counter[int] = field(default_factory=Counter)
    """For each stream's handle."""

    def open(self) -> None:
        if self.is_closed:
            self.is_closed = False
            self.opener()


def closed(gates: Iterable[Gate]) -> list[Gate]:
    return [gate for gate in gates if gate.is_closed]


class Gates:
    """Follows records and waits, so that a host that blocks has just its own gates opened."""

    def __init__(self, device_type: str, close: Callable[[Any], Opener]) -> None:
        self._close = close
        # Two stream objects may stand for one stream without being equal.
        self.handle = operator.attrgetter(f"{device_type}_stream")
        self._all: list[Gate] = []
        self._before: defaultdict[int, list[Gate]] = defaultdict(list)
        self._own: dict[tuple[int, Role], Gate] = {}

    def hold_back(self, stream: Any, role: Role) -> None:
        """Put what is launched on `stream` from now on behind a gate of this role."""
        handle = self.handle(stream)
        gate = self._own.get((handle, role))
        # A new gate after each record lets the host wait for one step while the next stays held.
        if gate is None or not gate.is_closed or gate.has_record_behind:
            gate = self._own[handle, role] = Gate(role, self._close(stream))
            self._all.append(gate)
            self.note_wait(stream, [gate])

    def before(self, stream: Any) -> list[Gate]:
        """The gates that the stream's work so far is behind."""
        return closed(self._before[self.handle(stream)])

    def note_record(self, stream: Any) -> list[Gate]:
        gates = self.before(stream)
        for gate in gates:
            gate.has_record_behind = True
        return gates

    def note_wait(self, stream: Any, gates: Iterable[Gate]) -> None:
        self._before[self.handle(stream)] = closed(dict.fromkeys([*self.before(stream), *gates]))

    def note_launches(self, stream: Any, count: int) -> int:
        """Returns how many then wait on this stream."""
        handle, gates = self.handle(stream), self.before(stream)
        for gate in gates:
            gate.launches_behind[handle] += count
        return max((gate.launches_behind[handle] for gate in gates), default=0)

    def all_closed(self) -> list[Gate]:
        return closed(self._all)
