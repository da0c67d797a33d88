"""What lies beneath `FSOffloadingSpec`: cuFile, which copies between files and device memory."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kvconform import trace
from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.device import SimSession
from kvconform.sim.simulation import NETWORK_STREAMS, active
from kvconform_adapters.vllm import seams

source.look_through(__name__)


class _Driver:
    """A handle is a second descriptor of the file, without O_DIRECT, since pages here are tiny.
    A call returns when its copy is over, and keeps no order with the device's kernels."""

    def __init__(self) -> None:
        self._streams = itertools.cycle(NETWORK_STREAMS)

    def _copy(self, source: int, target: int, size: int) -> None:
        simulation, stream = active(), next(self._streams)
        simulation.copy([source], [target], [size], stream)
        simulation.synchronize(simulation.record(stream))

    def register(self, descriptor: int) -> int:
        return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)

    def read(self, handle: int, address: int, size: int, offset: int = 0) -> int:
        data = os.pread(handle, size, offset)
        active().kept.append(buffer := ctypes.create_string_buffer(data, len(data)))
        self._copy(ctypes.addressof(buffer), address, len(data))
        if len(data) < size:
            active().trace.emit(trace.CopyFailed([(address, address + size)]))
        return len(data)

    def write(self, handle: int, address: int, size: int, offset: int = 0) -> int:
        active().kept.append(buffer := ctypes.create_string_buffer(size))
        self._copy(address, ctypes.addressof(buffer), size)
        return os.pwrite(handle, buffer.raw, offset)


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    if not isinstance(bench.device, SimSession):
        raise bench.device.refuse("cuFile's stand-in on a real device")
    if "cufile" not in bench.kept:
        from vllm.v1.kv_offload.fs.gds.worker import GDSOffloadingWorker

        bench.kept["cufile"] = driver = _Driver()
        unneeded = ("cuFileDriverOpen", "cuFileDriverClose", "cuFileSetParameterBool")
        calls = {
            **dict.fromkeys(unneeded, lambda *args: None),
            "cuFileHandleRegister": driver.register,
            "cuFileHandleDeregister": os.close,
            "cuFileRead": driver.read,
            "cuFileWrite": driver.write,
        }
        module = seams.module_of(GDSOffloadingWorker)
        spelt: dict[str, Any] = {seams.spelling(module, name): call for name, call in calls.items()}
        bench.cleanup.enter_context(mock.patch.multiple(module, **spelt))
    yield
