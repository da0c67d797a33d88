"""Stands in for the native libraries beneath a subject: CUDA's runtime and driver, and vLLM's."""

import ctypes
import enum
import re
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kvconform import source
from kvconform.sim.simulation import DEFAULT_STREAM, DeviceError, active, local
from kvconform.sim.tensors import raw

_SOURCE_ACCESS_ORDER_STREAM = 1
_SOURCE_ACCESS_ORDER_ANY = 3
_CUDA_LIBRARY = re.compile(r"libcuda(rt)?[.-]")


class _Result(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713


def unmodelled(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        raise active().refuse(name)

    return call


class _Library(ModuleType):
    """Has every function, as the real one does, but refuses a call of one that is not modelled."""

    def __init__(self, name: str, **functions: Any) -> None:
        super().__init__(name)
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"{self.__name__}.{name}")


def _integer(value: Any) -> int:
    return int(getattr(value, "value", value))


def _host_register(pointer: Any, size: Any, flags: Any = 0) -> _Result:
    active().pinned_memory.add(_integer(pointer), _integer(size))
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


RUNTIME = _Library(
    "libcudart",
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
    failed_index: int,
    stream: int,
) -> int:
    """`cuMemcpyBatchAsync`. ctypes swallows exceptions, so none may leave this function."""
    simulation = active()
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


_MEMCPY_BATCH_ASYNC = ctypes.CFUNCTYPE(ctypes.c_uint, *[ctypes.c_size_t] * 9)(_memcpy_batch_async)


def _get_proc_address(symbol: bytes, version: int, flags: int) -> tuple[_Result, int | None, int]:
    if symbol != b"cuMemcpyBatchAsync":
        raise active().refuse(symbol.decode())
    return _Result.CUDA_SUCCESS, ctypes.cast(_MEMCPY_BATCH_ASYNC, ctypes.c_void_p).value, 0


def _swap_blocks_batch(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, reads_early: bool = False
) -> None:
    simulation = active()
    simulation.scheduler.point()
    with raw():
        simulation.copy(sources.tolist(), targets.tolist(), sizes.tolist(), None, reads_early)


def _cover_operators() -> None:
    """vLLM's kernels live in `torch.ops._C*`. A missing one is our gap, not the subject's crash."""
    namespace: Any = torch._ops._OpNamespace
    find = namespace.__getattr__

    def find_or_refuse(operators: Any, name: str) -> Any:
        try:
            return find(operators, name)
        except AttributeError:
            if local.simulation and operators.name.startswith("_C") and not name.startswith("_"):
                return unmodelled(f"torch.ops.{operators.name}.{name}")
            raise

    namespace.__getattr__ = find_or_refuse
    vars(torch.ops._C_cache_ops).update(swap_blocks_batch=_swap_blocks_batch)


class _Loader(ctypes.CDLL):
    def __new__(cls, name: Any = None, *args: Any, **kwargs: Any) -> Any:
        if local.simulation and _CUDA_LIBRARY.search(str(name)):
            return RUNTIME
        return super().__new__(cls)


def install() -> None:
    _cover_operators()
    vars(ctypes).update(CDLL=_Loader)
    driver = _Library(
        "cuda.bindings.driver",
        cuGetProcAddress=_get_proc_address,
        CUresult=_Result,
        CUstream=type("CUstream", (int,), {}),  # libraries that vLLM imports test for this type
    )
    bindings = _Library("cuda.bindings", driver=driver, runtime=_Library("cuda.bindings.runtime"))
    for module in (_Library("cuda", bindings=bindings), bindings, driver, bindings.runtime):
        sys.modules[module.__name__] = module
