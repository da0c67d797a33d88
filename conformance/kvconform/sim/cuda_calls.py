"""The copy, memory, stream and event calls of CUDA's runtime and driver.

Each is written once, as a function that returns its results, and offered as C has it for `ctypes`
and as `cuda.bindings` has it.
"""

import ctypes
import enum
from collections.abc import Callable
from typing import Any

import torch

from kvconform.core import source
from kvconform.sim import kernels, libraries, shim, tensors
from kvconform.sim.memory import MEMORY
from kvconform.sim.simulation import DEFAULT_STREAM, DeviceError, active, local, unpooled_handles

_NON_BLOCKING = 1
_Call = Callable[..., int | None]


class Result(enum.IntEnum):
    CUDA_SUCCESS = cudaSuccess = success = 0
    CUDA_ERROR_INVALID_VALUE = cudaErrorInvalidValue = 1
    CUDA_ERROR_NOT_READY = cudaErrorNotReady = 600
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = cudaErrorHostMemoryAlreadyRegistered = 712
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = cudaErrorHostMemoryNotRegistered = 713


class _Kind(enum.IntEnum):
    cudaMemcpyHostToHost = 0
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2
    cudaMemcpyDeviceToDevice = 3
    cudaMemcpyDefault = 4


def integer(value: Any) -> int:
    if isinstance(value, ctypes.Array | ctypes._Pointer | bytes) or hasattr(value, "_obj"):
        value = ctypes.cast(value, ctypes.c_void_p)
    if isinstance(value, shim.Stream):
        return value.stream_id
    return int(getattr(value, "value", value) or 0)  # ctypes gives a null pointer as None


def _copy_rows(
    targets: range, origins: range, size: int, stream: int, is_async: bool = True
) -> None:
    simulation = active()
    simulation.point()
    if not (size and targets):
        return
    is_known = simulation.device_memory.covers, simulation.pinned_memory.covers
    sources: range | list[int] = origins
    if not any(covers(origins[0]) for covers in is_known):  # pageable: staged during the call
        staged = [ctypes.create_string_buffer(bytes(MEMORY[o : o + size]), size) for o in origins]
        simulation.kept += staged
        sources = [ctypes.addressof(row) for row in staged]
    simulation.copy(sources, targets, [size] * len(targets), stream, is_async_memcpy=is_async)
    if not any(covers(targets[0]) for covers in is_known):  # it could be freed under the copy
        _wait_for_stream(stream)


def _copy_on_the_host(target: int, origin: int, size: int, stream: int) -> None:
    def run() -> None:
        MEMORY[target : target + size] = MEMORY[origin : origin + size]

    _wait_for_stream(stream)
    footprint = [(origin, origin + size)], [(target, target + size)]
    active().run_on_host("a host copy", run, lambda: footprint)


def _is_host_to_host(target: int, origin: int, kind: int) -> bool:
    """Without that kind, an address that is neither the device's nor pinned may be a wild one."""
    simulation, ends = active(), (target, origin)
    is_known = kind == _Kind.cudaMemcpyHostToHost or all(map(simulation.pinned_memory.covers, ends))
    return is_known and not any(map(simulation.device_memory.covers, ends))


def _copy_async(
    target: int, origin: int, size: int, kind: int, stream: int = DEFAULT_STREAM
) -> None:
    if _is_host_to_host(target, origin, kind):
        _copy_on_the_host(target, origin, size, stream)
    else:
        _copy_rows(range(target, target + 1), range(origin, origin + 1), size, stream)


def _copy(target: int, origin: int, size: int, kind: int = _Kind.cudaMemcpyDefault) -> None:
    """From pageable memory, it returns once the source is staged, and not once it has arrived."""
    if _is_host_to_host(target, origin, kind):
        _copy_on_the_host(target, origin, size, DEFAULT_STREAM)
        return
    on_device, is_pinned = active().device_memory.covers, active().pinned_memory.covers
    if is_staged := not (on_device(origin) or is_pinned(origin)):
        _wait_for_stream(DEFAULT_STREAM)
    _copy_rows(range(target, target + 1), range(origin, origin + 1), size, DEFAULT_STREAM, False)
    if not (is_staged or (on_device(target) and on_device(origin))):
        _wait_for_stream(DEFAULT_STREAM)


def _copy_2d_async(
    target: int, target_pitch: int, origin: int, origin_pitch: int, width: int, *rest: int
) -> None:
    height, _, stream = (*rest, DEFAULT_STREAM)[:3]
    targets = range(target, target + height * target_pitch, target_pitch)
    _copy_rows(targets, range(origin, origin + height * origin_pitch, origin_pitch), width, stream)


def _set_async(target: int, value: int, size: int, stream: int = DEFAULT_STREAM) -> None:
    if not active().device_memory.covers(target, size):
        raise DeviceError

    def run() -> None:
        MEMORY[target : target + size] = bytes([value & 0xFF]) * size

    footprint = (), [(target, target + size)]
    active().launch("a memset", run, lambda: footprint, site=source.caller(), handle=stream)


def _allocator(placement: tensors.Placement) -> _Call:
    def allocate(size: int, flags: int = 0) -> int:
        with tensors.raw():
            memory = tensors.place(kernels.poison(torch.empty(size, dtype=torch.uint8)), placement)
            active().kept.append(memory)
            return memory.data_ptr()

    return allocate


def _host_register(start: int, size: int, flags: int = 0) -> Result | None:
    if not active().pinned_memory.register(start, size):
        return Result.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
    return None


def _host_unregister(start: int) -> Result | None:
    # The caller is about to unmap the range, and a pending copy would take this process down.
    # Drivers may wait here too, so a subject that relies on it is given the benefit of the doubt.
    _wait_for_device()
    if local.simulation and not local.simulation.pinned_memory.remove(start):
        return Result.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
    return None


def _wait_for_device(*ignored: int) -> None:
    if local.simulation:  # or else a finaliser calls it, after its example has ended
        local.simulation.synchronize_device()


def _new_stream(flags: int = 0, priority: int = 0) -> int:
    handle = next(unpooled_handles)
    if not flags & _NON_BLOCKING:
        active().blocking_streams.add(handle)
    return handle


def _wait_for_stream(stream: int) -> None:
    shim.Stream(stream_id=stream).synchronize()


def _event(handle: int) -> shim.Event:
    if handle not in active().events:
        raise active().refuse("an event of an earlier example")
    event: shim.Event = active().events[handle]
    return event


def _readiness(is_done: bool) -> Result | None:
    return None if is_done else Result.CUDA_ERROR_NOT_READY


def _nothing(*ignored: int) -> None:
    pass


_WITHOUT_A_RESULT: dict[str, _Call] = {
    "cudaMemcpy cuMemcpy cuMemcpyHtoD cuMemcpyDtoH cuMemcpyDtoD": _copy,
    "cuMemcpyAsync cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync": (
        lambda to, origin, size, *on: _copy_async(to, origin, size, _Kind.cudaMemcpyDefault, *on)
    ),
    "cudaMemcpyAsync": _copy_async,
    "cudaMemcpy2DAsync": _copy_2d_async,
    "cudaMemset cudaMemsetAsync cuMemsetD8 cuMemsetD8Async": _set_async,
    "cudaHostRegister cuMemHostRegister": _host_register,
    "cudaHostUnregister cuMemHostUnregister": _host_unregister,
    "cudaDeviceSynchronize cuCtxSynchronize": _wait_for_device,
    "cudaFree cudaFreeHost cuMemFree cuMemFreeHost": _wait_for_device,
    "cudaStreamSynchronize cuStreamSynchronize": _wait_for_stream,
    "cudaStreamQuery cuStreamQuery": lambda s: _readiness(shim.Stream(stream_id=s).query()),
    "cudaStreamWaitEvent cuStreamWaitEvent": (
        lambda stream, event, flags=0: _event(event).wait(shim.Stream(stream_id=stream))
    ),
    "cudaEventRecord cuEventRecord": (
        lambda event, stream=DEFAULT_STREAM: _event(event).record(shim.Stream(stream_id=stream))
    ),
    "cudaEventSynchronize cuEventSynchronize": lambda event: _event(event).synchronize(),
    "cudaEventQuery cuEventQuery": lambda event: _readiness(_event(event).query()),
    "cudaStreamDestroy cuStreamDestroy cudaEventDestroy cuEventDestroy": _nothing,
    "cudaGetLastError cudaPeekAtLastError cudaSetDevice cuInit": _nothing,
    "cudaProfilerStart cudaProfilerStop cudaThreadExchangeStreamCaptureMode": _nothing,
}
_WITH_A_RESULT: dict[str, _Call] = {
    "cudaMalloc cuMemAlloc": _allocator("device"),
    "cudaMallocHost cudaHostAlloc cuMemAllocHost cuMemHostAlloc": _allocator("pinned"),
    "cudaHostGetDevicePointer cuMemHostGetDevicePointer": lambda address, flags: address,
    "cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority": _new_stream,
    "cuStreamCreate cuStreamCreateWithPriority": _new_stream,
    "cudaEventCreate cudaEventCreateWithFlags cuEventCreate": lambda *_: shim.Event().new_handle(),
    "cudaGetDevice": lambda: active().scheduler.current.rank,
    "cudaGetDeviceCount cuDeviceGetCount": lambda: 1,
}


def _status(call: _Call, *arguments: Any) -> Result:
    libraries.Use.of_cuda |= source.is_for_an_own_package()
    try:
        return Result(call(*map(integer, arguments)) or 0)
    except DeviceError:
        return Result.CUDA_ERROR_INVALID_VALUE


def _for_ctypes(call: _Call, has_result: bool) -> Callable[..., Result]:
    """A plain function, on which the subject may set `argtypes` and `restype`."""

    def with_result(out: Any, *arguments: Any) -> Result:
        target = out.contents if isinstance(out, ctypes._Pointer) else getattr(out, "_obj", out)
        value = ctypes.c_uint64(call(*map(integer, arguments)) or 0)
        ctypes.memmove(ctypes.addressof(target), ctypes.addressof(value), ctypes.sizeof(target))
        return Result.CUDA_SUCCESS

    return with_result if has_result else lambda *arguments: _status(call, *arguments)


def _for_bindings(call: _Call, has_result: bool) -> Callable[..., tuple[Any, ...]]:
    if has_result:
        return lambda *arguments: (Result.CUDA_SUCCESS, call(*map(integer, arguments)))
    return lambda *arguments: (_status(call, *arguments),)


def _functions(convention: Callable[[_Call, bool], Any]) -> dict[str, Any]:
    return {
        name + version: convention(call, table is _WITH_A_RESULT)
        for table in (_WITHOUT_A_RESULT, _WITH_A_RESULT)
        for names, call in table.items()
        for name in names.split()
        for version in ("", "_v2")
    }


def c_functions() -> dict[str, Any]:
    return _functions(_for_ctypes) | {
        "cudaGetErrorString": lambda error: Result(integer(error)).name.encode(),
        "cudaError": Result,
    }


def bindings() -> dict[str, Any]:
    handles = ("CUstream", "CUevent", "CUdeviceptr", "cudaStream_t", "cudaEvent_t")
    return {
        **_functions(_for_bindings),
        **{name: type(name, (int,), {}) for name in handles},
        "cudaGetErrorString": lambda error: (Result.CUDA_SUCCESS, Result(error).name.encode()),
        "CUresult": Result,
        "cudaError_t": Result,
        "cudaMemcpyKind": _Kind,
        "cudaStreamDefault": 0,
        "cudaStreamNonBlocking": _NON_BLOCKING,
        "cudaEventDisableTiming": 2,
        "cudaHostAllocDefault": 0,
        "cudaHostRegisterDefault": 0,
        "cudaHostRegisterPortable": 1,
    }
