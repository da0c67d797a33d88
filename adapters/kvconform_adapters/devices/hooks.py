"""Pass-through wrappers in torch that tell the running example of a subject's device calls.

They sit on classes and operators, not in a torch mode, so they also hold in a subject's threads
and inside its custom operators. Copies made any other way are neither traced nor held back.
"""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvconform import trace
from kvconform.core import source
from kvconform.sim.libraries import batch_copy_type, cover_operators
from kvconform.trace import Role, Span
from kvconform_adapters.devices import generic
from kvconform_adapters.devices.session import HardwareSession, InjectedFault

Wrapper = Callable[..., Any]
_CUDA_ERROR_INVALID_VALUE = 1


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Within an example, call `wrapper(session, original, ...)` in place of `owner.name`."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        session = HardwareSession.current
        if session is None or not session.is_tracing:
            return original(*args, **kwargs)
        return wrapper(session, original, *args, **kwargs)

    setattr(owner, name, functools.wraps(original, updated=())(call))


def _record(session: HardwareSession, record: Wrapper, event: Any, stream: Any = None) -> None:
    with session.recording(event, stream or session.module.current_stream()):
        record(event, stream)


def _wait(session: HardwareSession, wait: Wrapper, event: Any, stream: Any = None) -> None:
    with session.stream_waiting(event, stream or session.module.current_stream()):
        wait(event, stream)


def _query(session: HardwareSession, query: Wrapper, polled: Any) -> bool:
    if not (is_complete := bool(query(polled))):
        session.polled_in_vain(polled)
    return is_complete


def _synchronize_event(session: HardwareSession, synchronize: Wrapper, event: Any) -> None:
    session.before_host_wait(event)
    synchronize(event)


def _synchronize_stream(session: HardwareSession, synchronize: Wrapper, stream: Any) -> None:
    session.before_drain(stream)
    synchronize(stream)


def _synchronize_device(session: HardwareSession, synchronize: Wrapper, device: Any = None) -> None:
    session.before_drain(None)
    synchronize(device)


def _wait_for_threads(session: HardwareSession, wait: Wrapper, *args: Any, **kwargs: Any) -> Any:
    with session.untraced(), session.waiting_for_threads():
        return wait(*args, **kwargs)


def _start(session: HardwareSession, start: Wrapper, thread: threading.Thread) -> None:
    run = thread.run

    def run_and_report() -> None:
        try:
            run()
        except Exception as error:
            site = source.blame(error)
            lost = trace.harness_error(repr(error))
            session.trace.emit(trace.failure(error, site) if site else lost)

    thread.run = run_and_report  # type: ignore[method-assign]
    session.threads.add(thread)
    with session.untraced():  # it waits for the new thread to come up, and for no held one
        start(thread)


def _spans(tensor: torch.Tensor) -> list[Span]:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if in_memory_order.is_contiguous():
        return [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)]
    return [span for part in in_memory_order.unbind() for span in _spans(part)]


def _copy(
    session: HardwareSession, copy: Wrapper, target: Any, src: Any, non_blocking: bool = False
) -> Any:
    on_device = [t.device.type == session.torch_device.type for t in (src, target)]
    if session.is_in_runner or not any(on_device):
        return copy(target, src, non_blocking)
    direction: Role | None = None if all(on_device) else "store" if on_device[0] else "load"
    # With pageable memory CUDA stages a load and returns, while a store, and torch_npu, wait.
    is_pageable = direction and not (target if on_device[0] else src).is_pinned()
    waits_anyway = is_pageable and (direction == "store" or session.torch_device.type != "cuda")
    blocks = bool(direction and (waits_anyway or not non_blocking))
    with session.copying(direction, _spans(src), _spans(target), blocks=blocks):
        return copy(target, src, non_blocking)


def _batch(
    session: HardwareSession, columns: Sequence[Sequence[int]], stream: Any = None
) -> contextlib.AbstractContextManager[None]:
    sources, targets, sizes = columns
    reads = [(start, start + size) for start, size in zip(sources, sizes, strict=True)]
    writes = [(start, start + size) for start, size in zip(targets, sizes, strict=True)]
    is_store = any(session.memory.storage_of(*span) for span in reads[:1])
    return session.copying("store" if is_store else "load", reads, writes, stream)


def _swap_blocks_batch(session: HardwareSession, swap: Wrapper, *args: Any) -> None:
    with _batch(session, [column.tolist() for column in args[:3]]):
        swap(*args)


@functools.cache  # the caller keeps only the address, so the callback must live on
def _traced_batch_copy(address: int, version: int) -> Any:
    real = batch_copy_type(version)(address)

    def copy(targets: int, sources: int, sizes: int, count: int, *rest: int) -> int:
        session = HardwareSession.current
        if session is None or not session.is_tracing:
            return int(real(targets, sources, sizes, count, *rest))
        columns = [
            list((ctypes.c_uint64 * count).from_address(a)) for a in (sources, targets, sizes)
        ]
        try:
            with _batch(session, columns, session.module.ExternalStream(rest[-1])):
                return int(real(targets, sources, sizes, count, *rest))
        except InjectedFault:
            return _CUDA_ERROR_INVALID_VALUE
        except Exception as error:  # ctypes would swallow it
            session.refuse(f"this call of cuMemcpyBatchAsync ({error})")
            return _CUDA_ERROR_INVALID_VALUE

    return batch_copy_type(version)(copy)


def _get_proc_address(
    session: HardwareSession, find: Wrapper, symbol: bytes, version: int, *args: Any
) -> Any:
    status, address, *rest = find(symbol, version, *args)
    if symbol == b"cuMemcpyBatchAsync" and address:
        address = ctypes.cast(_traced_batch_copy(int(address), version), ctypes.c_void_p).value
    return status, address, *rest


def _copy_one_by_one(sources: Any, targets: Any, sizes: Any, reads_early: bool = False) -> None:
    """Takes the place of vLLM's batch copy, which a fetched release lacks. vLLM itself falls
    back to such a loop on drivers that have no batch call."""
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    for piece in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        if status := copy(*map(ctypes.c_uint64, piece), stream):
            raise RuntimeError(f"cuMemcpyAsync failed with error {status}")


def _missing_operator(name: str) -> Wrapper | None:
    def refuse(*args: Any) -> None:
        assert session
        raise session.give_up(f"{name} is missing: this needs an installed vLLM with its kernels")

    session = HardwareSession.current
    if session and name.endswith("_C_cache_ops.swap_blocks_batch") and not torch.version.hip:
        return functools.partial(_swap_blocks_batch, session, _copy_one_by_one)
    return refuse if session else None


def install(module: Any) -> None:
    importlib.import_module("torch._dynamo")  # it must see the real Event class
    source.look_through(__package__)
    cover_operators(_missing_operator)
    wrap(module.Event, "record", _record)
    wrap(module.Event, "wait", _wait)
    wrap(module.Event, "query", _query)
    wrap(module.Event, "synchronize", _synchronize_event)
    wrap(module.Stream, "query", _query)
    wrap(module.Stream, "synchronize", _synchronize_stream)
    wrap(module, "synchronize", _synchronize_device)
    wrap(torch.accelerator, "synchronize", _synchronize_device)
    wrap(torch.Tensor, "copy_", _copy)
    wrap(threading.Thread, "start", _start)
    wrap(threading.Thread, "join", _wait_for_threads)
    wrap(threading.Condition, "wait", _wait_for_threads)  # and so events, queues and futures
    generic.install(module)
    with contextlib.suppress(ImportError):
        wrap(importlib.import_module("cuda.bindings.driver"), "cuGetProcAddress", _get_proc_address)


_wrapped_operators: set[str] = set()


def wrap_native_copies() -> None:
    """The operators appear only once a subject has loaded its kernels."""
    for name in {"_C_cache_ops", "_C_ascend"} - _wrapped_operators:
        operators = getattr(torch.ops, name)
        if hasattr(operators, "swap_blocks_batch"):
            _wrapped_operators.add(name)
            wrap(operators, "swap_blocks_batch", _swap_blocks_batch)
