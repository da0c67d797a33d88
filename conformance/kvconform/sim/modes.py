"""The two torch modes through which a subject's tensor code reaches the simulator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvconform.sim import kernels, tensors
from kvconform.sim.simulation import active, local
from kvconform.sim.tensors import is_pinned, on_device, place, raw

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _is_accelerator(device: Any) -> bool:
    if isinstance(device, int):
        device = torch.device(tensors.DEVICE.type, device)
    device = torch.device(device)
    if device.type == "cuda":
        tensors.require_cuda('a tensor on the device "cuda"')
    if device.type == tensors.DEVICE.type and device.index not in (
        None,
        0,
        active().scheduler.current.rank,
    ):
        raise active().refuse(f"a second device ({device})")
    return bool(device.type == tensors.DEVICE.type)


def _transfer(tensor: torch.Tensor, to_device: bool, dtype: Any, non_blocking: bool) -> Any:
    with raw():
        result = kernels.poison(torch.empty_like(tensor, dtype=dtype))
    if to_device or non_blocking:  # torch pins the result of a non-blocking copy to the host
        place(result, "device" if to_device else "pinned")
    return torch.ops.aten.copy_(result, tensor, non_blocking)


def _to(tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (torch.device(tensors.DEVICE.type, args[0]), *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return torch.empty_like(tensor, dtype=dtype, device=device)
    if device is not None and _is_accelerator(device) != on_device(tensor):
        return _transfer(tensor, _is_accelerator(device), dtype, non_blocking)
    memory_format = memory_format or torch.preserve_format
    return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False) -> Any:
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking)


def _pin_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_pinned(tensor) else place(tensor.clone(), "pinned")


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    if on_device(tensor) and not force:
        raise TypeError(f"can't convert {tensors.DEVICE} device type tensor to numpy")
    host = _to(tensor, "cpu") if force else tensor
    with raw():
        return host.numpy(force=force)


def _tolist(tensor: torch.Tensor) -> Any:
    host = _to(tensor, "cpu").clone()  # the clone is a read that the race detector sees
    with raw():
        return host.tolist()


def _from_data(convert: Callable[..., Any], data: Any, **kwargs: Any) -> Any:
    device, pin_memory = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
    with raw() if isinstance(data, list) and not data else contextlib.nullcontext():
        result = convert(data, **kwargs)  # vLLM makes an empty one whenever it needs a dtype's size
    if pin_memory:
        return _pin_memory(result)
    return result if device is None else _to(result, device)


_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.to: _to,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.cpu: lambda tensor, **memory_format: _to(tensor, "cpu", **memory_format),
    torch.Tensor.pin_memory: _pin_memory,
    torch.Tensor.numpy: _numpy,
    torch.Tensor.tolist: _tolist,
    **{f: functools.partial(_from_data, f) for f in (torch.tensor, torch.as_tensor, torch.asarray)},
}


@functools.cache
def _copies_placement(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


class _Placement(TorchFunctionMode):
    """Handles `device=` and `pin_memory=` before torch goes looking for a driver."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rewrite := _REWRITES.get(func):
            return rewrite(*args, **kwargs or {})
        inherits = _copies_placement(getattr(func, "__name__", ""))
        if not (kwargs or inherits):
            return func(*args)
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            to_device = _is_accelerator(kwargs["device"])
            kwargs["device"] = "cpu" if to_device else kwargs["device"]
        else:
            to_device = inherits and on_device(args[0])
        pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if (to_device or pinned) and isinstance(result, torch.Tensor):
            place(result, "device" if to_device else "pinned")
        return result


@functools.cache
def _kind(operator: Any) -> str:
    name = operator._schema.name.partition("::")[2]
    if operator.namespace != "aten":
        return "custom"
    if operator.has_kernel_for_dispatch_key(_COMPOSITE):
        return "composite"
    if name.startswith(("empty", "new_empty")):
        return "uninitialised"
    touches_no_bytes = operator.is_view or torch.Tag.inplace_view in operator.tags
    if touches_no_bytes or name in ("set_", "_unsafe_view") or _copies_placement(name):
        return "immediate"
    return "kernel"


class _Deferral(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would cost time on every call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _kind(func)
        if kind == "immediate":
            return func(*args, **kwargs)
        if local.is_in_runner and kind in ("kernel", "composite"):
            with torch._C.DisableTorchFunction():
                if not kernels.touches_kv_cache(active(), args):
                    return kernels.run_at_once(active(), func, args, kwargs)
        # torch leaves both modes while their handlers run. Without entering them again, the
        # copies inside a custom operator would happen at once and correct code would look wrong.
        if kind == "custom":
            with intercepting():
                return func.redispatch(_CPU_KEYS, *args, **kwargs)
        if kind == "composite":  # seen undecomposed under inference mode
            with self:
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if kind == "uninitialised":
                return kernels.poison(func(*args, **kwargs))
            if func is torch.ops.aten.copy_.default and any(map(on_device, args[:2])):
                return kernels.copy(active(), *args, **kwargs)
            return kernels.dispatch(active(), kernels.Call(func, args, kwargs))


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    with _Placement(), _Deferral():  # type: ignore[no-untyped-call]
        yield
