"""The simulator as an NVIDIA GPU: `torch.cuda`, CUDA's runtime and driver, and vLLM's copies."""

import ctypes
import enum
import functools
from types import SimpleNamespace
from typing import Any

import torch

from kvconform.core import source
from kvconform.sim import shim
from kvconform.sim.libraries import (
    Library,
    batch_copy_type,
    cover_cuda_libraries,
    cover_operators,
    unmodelled,
)
from kvconform.sim.simulation import DEFAULT_STREAM, DeviceError, active, local
from kvconform.sim.tensors import raw

_SOURCE_ACCESS_ORDER_STREAM = 1
_SOURCE_ACCESS_ORDER_ANY = 3


class _Result(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713


def _integer(value: Any) -> int:
    return int(getattr(value, "value", value) or 0)  # ctypes gives a null pointer as None


def _host_register(pointer: Any, size: Any, flags: Any = 0) -> _Result:
    start, size, pinned = _integer(pointer), _integer(size), active().pinned_memory
    if pinned.overlaps(start, size):
        return _Result.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
    pinned.add(start, size)
    return _Result.CUDA_SUCCESS


def _host_unregister(pointer: Any) -> _Result:
    if local.simulation is None:  # a finaliser, after its example has ended
        return _Result.CUDA_SUCCESS
    # The caller is about to unmap the range, and a pending copy would take this process down.
    # Drivers may wait here too, so a subject that relies on it is given the benefit of the doubt.
    local.simulation.synchronize_device()
    if not local.simulation.pinned_memory.remove(_integer(pointer)):
        return _Result.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
    return _Result.CUDA_SUCCESS


def _stream_wait_value(stream: Any, address: Any, value: Any, flags: Any) -> _Result:
    """`cuStreamWaitValue32` with "at least", which the device `cuda` holds a stream with."""
    word = ctypes.c_uint32.from_address(_integer(address))
    active().gate("cuStreamWaitValue32", _integer(stream), lambda: word.value >= _integer(value))
    return _Result.CUDA_SUCCESS


def _memcpy_async(target: Any, origin: Any, size: Any, stream: Any) -> _Result:
    active().scheduler.point()
    active().copy([_integer(origin)], [_integer(target)], [_integer(size)], _integer(stream))
    return _Result.CUDA_SUCCESS


_LIBRARY = Library(
    "libcuda",
    cuMemcpyAsync=_memcpy_async,
    cuStreamWaitValue32_v2=_stream_wait_value,
    cudaHostRegister=_host_register,
    cudaHostUnregister=_host_unregister,
    cudaGetLastError=lambda: _Result.CUDA_SUCCESS,
    cudaError=SimpleNamespace(success=_Result.CUDA_SUCCESS),
)


def _memcpy_batch_async(
    targets: int,
    sources: int,
    sizes: int,
    count: int,
    attributes: int,
    attribute_indices: int,
    num_attributes: int,
    *rest: int,
) -> int:
    """`cuMemcpyBatchAsync`. ctypes swallows exceptions, so none may leave this function."""
    simulation, stream = active(), rest[-1]
    order = ctypes.c_uint.from_address(attributes).value if num_attributes == 1 else None
    if order not in (_SOURCE_ACCESS_ORDER_STREAM, _SOURCE_ACCESS_ORDER_ANY):
        simulation.refuse("cuMemcpyBatchAsync with a source access order other than STREAM or ANY")
        return _Result.CUDA_ERROR_INVALID_VALUE
    if stream == DEFAULT_STREAM:
        return _Result.CUDA_ERROR_INVALID_VALUE

    def read(address: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    try:
        reads_early = order == _SOURCE_ACCESS_ORDER_ANY
        simulation.copy(read(sources), read(targets), read(sizes), stream, reads_early)
    except DeviceError:
        return _Result.CUDA_ERROR_INVALID_VALUE
    except Exception as error:
        simulation.crashed(error, source.blame(error))
    return _Result.CUDA_SUCCESS


@functools.cache  # the caller keeps only the address, so the callback must live on
def _batch_copy_address(version: int) -> ctypes.c_void_p:
    return ctypes.cast(batch_copy_type(version)(_memcpy_batch_async), ctypes.c_void_p)


def _get_proc_address(symbol: bytes, version: int, flags: int) -> tuple[_Result, int | None, int]:
    if symbol != b"cuMemcpyBatchAsync":
        raise active().refuse(symbol.decode())
    return _Result.CUDA_SUCCESS, _batch_copy_address(version).value, 0


def swap_blocks_batch(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, reads_early: bool = False
) -> None:
    simulation = active()
    simulation.scheduler.point()
    with raw():
        simulation.copy(sources.tolist(), targets.tolist(), sizes.tolist(), None, reads_early)


def install() -> None:
    functions = shim.DEVICE_MODULE | {"cudart": shim.returning(_LIBRARY)}
    shim.install(functions, unmodelled)
    cover_operators()
    vars(torch.ops._C_cache_ops).update(swap_blocks_batch=swap_blocks_batch)
    driver = Library("cuda.bindings.driver", cuGetProcAddress=_get_proc_address, CUresult=_Result)
    cover_cuda_libraries(_LIBRARY, driver)
