"""The calls of CUDA's runtime and driver that connectors make themselves."""

import contextlib
import ctypes
import importlib
import mmap
from collections.abc import Iterator
from typing import Any

import torch

from kvconform.sim.libraries import batch_copy_type
from kvconform_hardware.probes.copies import loaded_after_overwriting
from kvconform_hardware.probes.workbench import NotAsked, Workbench, overwrite

_ORDER_STREAM, _ORDER_ANY = 1, 3
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713


class _HostPages:
    def __init__(self, bench: Workbench) -> None:
        bench.require_nvidia()
        self.tensor = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
        major = (torch.version.cuda or "").partition(".")[0]
        self._runtime = ctypes.CDLL(f"libcudart.so.{major}")

    def _call(self, name: str, offset: int, *arguments: Any) -> int:
        address = ctypes.c_void_p(self.tensor.data_ptr() + offset)
        status = int(getattr(self._runtime, name)(address, *arguments))
        self._runtime.cudaGetLastError()  # or torch would raise it at its next launch
        return status

    def register(self, offset: int = 0) -> int:
        size = ctypes.c_size_t(len(self.tensor) - offset)
        return self._call("cudaHostRegister", offset, size, 0)

    def unregister(self) -> int:
        return self._call("cudaHostUnregister", 0)

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        self.register()
        try:
            yield
        finally:
            self.unregister()


def registered_memory_is_pinned(bench: Workbench) -> bool:
    pages = _HostPages(bench)
    with pages.registered():
        return pages.tensor.is_pinned() and loaded_after_overwriting(bench, pages.tensor) == 2


def a_range_is_registered_once_and_unregistered_once(bench: Workbench) -> bool:
    pages = _HostPages(bench)
    statuses = [pages.register(), pages.register(mmap.PAGESIZE)]
    statuses += [pages.unregister(), pages.unregister()]
    return statuses == [0, _ALREADY_REGISTERED, 0, _NOT_REGISTERED]


def unregistering_waits_for_the_device(bench: Workbench) -> bool:
    pages = _HostPages(bench)
    pages.register()
    return bench.waits_for_compute(pages.unregister)


def _load_batch(
    bench: Workbench, order: int, version: int = 12080, null_stream: bool = False
) -> int:
    """Copies the host byte to the device byte, and returns the driver's status."""
    bench.require_nvidia()
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise NotAsked("cuda-bindings is not installed") from None
    _, address, _ = driver.cuGetProcAddress(b"cuMemcpyBatchAsync", version, 0)
    if not address:
        raise NotAsked(f"the driver has no cuMemcpyBatchAsync of version {version}")
    target, source = (ctypes.c_uint64(t.data_ptr()) for t in (bench.on_device, bench.on_host))
    size, first_copy, failed_copy = ctypes.c_size_t(1), ctypes.c_size_t(0), ctypes.c_size_t(0)
    attributes, at = (ctypes.c_uint * 6)(order), ctypes.addressof
    arguments = [at(target), at(source), at(size), 1, at(attributes), at(first_copy), 1]
    arguments += [at(failed_copy)] if version < 13000 else []
    stream = 0 if null_stream else bench.module.current_stream().cuda_stream
    return int(batch_copy_type(version)(int(address))(*arguments, stream))


def _loaded_by_batch(bench: Workbench, order: int, version: int = 12080) -> int | None:
    """As `loaded_after_overwriting`. 9 if the load overtook the compute before it."""
    overwrite(bench.on_host, 1)
    bench.held_compute(9)
    status = _load_batch(bench, order, version)
    bench.pause()
    overwrite(bench.on_host, 2)
    bench.finish()
    return None if status else int(bench.on_device.item())


def a_batch_in_stream_order_reads_when_it_runs(bench: Workbench) -> bool:
    return _loaded_by_batch(bench, _ORDER_STREAM) == 2


def a_batch_takes_one_argument_less_from_cuda_13(bench: Workbench) -> bool:
    if int((torch.version.cuda or "13").partition(".")[0]) < 13:
        raise NotAsked("torch was built for an older CUDA")
    return _loaded_by_batch(bench, _ORDER_STREAM, 13000) == 2


def a_batch_in_any_order_still_writes_in_stream_order(bench: Workbench) -> bool:
    """The simulator takes it that the read may come early."""
    loaded = _loaded_by_batch(bench, _ORDER_ANY)
    bench.seen = "it reads early" if loaded == 1 else "it reads in stream order"
    return loaded in (1, 2)


def a_batch_is_refused_on_the_null_stream(bench: Workbench) -> bool:
    return _load_batch(bench, _ORDER_STREAM, null_stream=True) != 0
