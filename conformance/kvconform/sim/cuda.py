"""The simulator as an NVIDIA GPU: `torch.cuda`, CUDA's runtime and driver, and vLLM's copies."""

import ctypes
import functools
import uuid
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kvconform.core import source
from kvconform.sim import cuda_calls, shim
from kvconform.sim.cuda_calls import Result, integer
from kvconform.sim.libraries import (
    Library,
    batch_copy_type,
    cover_cuda_libraries,
    cover_operators,
    unmodelled,
)
from kvconform.sim.simulation import DEFAULT_STREAM, DeviceError, active
from kvconform.sim.tensors import raw

_CUDA_VERSION, _COMPUTE_CAPABILITY = "12.8", (9, 0)
_SOURCE_ACCESS_ORDER_STREAM = 1
_SOURCE_ACCESS_ORDER_ANY = 3


def _stream_wait_value(stream: Any, address: Any, value: Any, flags: Any) -> Result:
    """`cuStreamWaitValue32` with "at least", which the device `cuda` holds a stream with."""
    word = ctypes.c_uint32.from_address(integer(address))
    active().gate("cuStreamWaitValue32", integer(stream), lambda: word.value >= integer(value))
    return Result.CUDA_SUCCESS


_LIBRARY = Library("libcuda", cuStreamWaitValue32_v2=_stream_wait_value, **cuda_calls.c_functions())


def _torchs_cudart() -> SimpleNamespace:
    """torch binds only these, so a call of any other is an `AttributeError` on a GPU too."""
    same = ("cudaHostRegister", "cudaHostUnregister", "cudaProfilerStart", "cudaProfilerStop")
    return SimpleNamespace(
        **{name: getattr(_LIBRARY, name) for name in (*same, "cudaStreamDestroy", "cudaError")},
        **{name: unmodelled(name) for name in ("cudaStreamCreate", "cudaMemGetInfo")},
        cudaGetErrorString=lambda error: Result(error).name,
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
        return Result.CUDA_ERROR_INVALID_VALUE
    if simulation.stream(stream).actor == DEFAULT_STREAM:
        return Result.CUDA_ERROR_INVALID_VALUE

    def read(address: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    try:
        reads_early = order == _SOURCE_ACCESS_ORDER_ANY
        batch = read(sources), read(targets), read(sizes)
        simulation.copy(*batch, stream, reads_early, is_async_memcpy=True)
    except DeviceError:
        return Result.CUDA_ERROR_INVALID_VALUE
    except Exception as error:
        simulation.crashed(error, source.blame(error))
    return Result.CUDA_SUCCESS


@functools.cache  # the caller keeps only the address, so the callback must live on
def _batch_copy_address(version: int) -> ctypes.c_void_p:
    return ctypes.cast(batch_copy_type(version)(_memcpy_batch_async), ctypes.c_void_p)


def _get_proc_address(symbol: bytes, version: int, flags: int) -> tuple[Result, int | None, int]:
    if symbol != b"cuMemcpyBatchAsync":
        raise active().refuse(symbol.decode())
    return Result.CUDA_SUCCESS, _batch_copy_address(version).value, 0


def swap_blocks_batch(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, reads_early: bool = False
) -> None:
    simulation = active()
    simulation.scheduler.point()
    with raw():
        batch = sources.tolist(), targets.tolist(), sizes.tolist()
        simulation.copy(*batch, None, reads_early, is_async_memcpy=True)


class _Version(ModuleType):
    @property
    def cuda(self) -> str | None:
        built_with: str | None = vars(self)["cuda"]
        return built_with or (_CUDA_VERSION if shim.asker_sees_the_device() else None)


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise active().refuse(f"the device property {name}")


def install() -> None:
    major, minor = _COMPUTE_CAPABILITY
    properties = _Properties(
        name="kvconform's simulator",
        major=major,
        minor=minor,
        total_memory=shim.TOTAL_MEMORY,
        multi_processor_count=132,
        is_integrated=0,
        uuid=uuid.UUID(int=0),
    )
    answers = {
        "cudart": _torchs_cudart(),
        **dict.fromkeys(("init", "manual_seed", "manual_seed_all")),
        "get_device_capability": _COMPUTE_CAPABILITY,
        "get_device_properties": properties,
        "is_bf16_supported": True,
    }
    functions = {name: shim.returning(answer) for name, answer in answers.items()}
    shim.install(shim.DEVICE_MODULE | functions, unmodelled)
    torch.version.__class__ = _Version
    vars(torch.cuda.nvtx).update(_nvtx=Library("nvtx", lambda name: shim.returning(0)))
    vars(torch.cuda.profiler).update(cudart=torch.cuda.cudart, check_error=shim.returning(None))
    cover_operators()
    vars(torch.ops._C_cache_ops).update(swap_blocks_batch=swap_blocks_batch)
    calls = cuda_calls.bindings()
    driver = Library("cuda.bindings.driver", cuGetProcAddress=_get_proc_address, **calls)
    cover_cuda_libraries(_LIBRARY, driver, Library("cuda.bindings.runtime", **calls))
