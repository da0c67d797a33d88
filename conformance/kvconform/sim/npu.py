"""The simulator as an Ascend NPU: `torch.npu`, `torch_npu` and vllm-ascend's copies."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from kvconform.sim import shim, tensors
from kvconform.sim.cuda import swap_blocks_batch
from kvconform.sim.libraries import Library, cover_cuda_libraries, cover_operators
from kvconform.sim.simulation import active, local

_FORMAT_ND = 2
# What one or the other of vllm-ascend's model runners points at `torch.npu`, besides the classes.
_CUDA_ALIASES = (
    "stream",
    "default_stream",
    "current_stream",
    "set_stream",
    "current_device",
    "synchronize",
    "mem_get_info",
    "is_current_stream_capturing",
)


def _not_portable(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: tensors.require_cuda(name)


class _ExternalEvent:
    """May be waited for before it is recorded. The device `npu` holds a stream with it."""

    def __init__(self) -> None:
        self._was_recorded = False

    def record(self, stream: shim.Stream | None = None) -> None:
        self._was_recorded = True

    def wait(self, stream: shim.Stream | None = None) -> None:
        handle = stream.stream_id if stream else None
        active().gate("torch.npu.ExternalEvent", handle, lambda: self._was_recorded)


def _swap_blocks_batch(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, direction: int
) -> None:
    swap_blocks_batch(sources, targets, sizes)


def _format_of(tensor: torch.Tensor) -> int:
    return getattr(tensor.untyped_storage(), "npu_format", _FORMAT_ND)


def _cast(tensor: torch.Tensor, storage_format: int) -> torch.Tensor:
    """A format is only a tag here. As on an NPU, it belongs to the storage, and a copy into a
    tensor keeps that tensor's."""
    cast = tensor.clone()
    active().kept.append(storage := cast.untyped_storage())
    vars(storage)["npu_format"] = storage_format
    return cast


def install() -> None:
    torch.utils.backend_registration.rename_privateuse1_backend("npu")
    functions = shim.DEVICE_MODULE | {"is_available": lambda: local.simulation is not None}
    classes = {"Stream": shim.Stream, "Event": shim.Event, "ExternalEvent": _ExternalEvent}
    npu = Library("torch.npu", **functions, **classes)
    torch._register_device_module("npu", npu)
    torch_npu = Library("torch_npu", npu=npu, get_npu_format=_format_of, npu_format_cast=_cast)
    sys.modules.update({"torch_npu": torch_npu, "torch_npu.npu": npu})
    shim.Stream.npu_stream = property(lambda stream: stream.stream_id)  # type: ignore[attr-defined]
    torch.Tensor.npu = lambda tensor, *args, **kwargs: tensor.to("npu", **kwargs)  # type: ignore[attr-defined]
    torch.Tensor.is_npu = property(tensors.on_device)  # type: ignore[attr-defined]

    aliases = {name: functions[name] for name in _CUDA_ALIASES}
    no_gpu = {"is_available": shim.returning(False), "device_count": shim.returning(0)}
    shim.install(aliases | no_gpu, _not_portable)
    cover_operators()
    vars(torch.ops._C_ascend).update(swap_blocks_batch=_swap_blocks_batch)
    vars(torch.ops._C_cache_ops).update(swap_blocks_batch=_not_portable("vLLM's CUDA copy kernel"))
    # Libraries that vLLM imports test their arguments for this type.
    driver = Library("cuda.bindings.driver", _not_portable, CUstream=type("CUstream", (int,), {}))
    runtime = Library("cuda.bindings.runtime", _not_portable)
    cover_cuda_libraries(Library("libcuda", _not_portable), driver, runtime)
