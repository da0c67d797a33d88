"""The two torch modes through which a subject's tensor code reaches the simulator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from kvconform.sim import kernels
from kvconform.sim.methods import REWRITES, is_accelerator
from kvconform.sim.shortcuts import SHORTCUTS
from kvconform.sim.simulation import active, local
from kvconform.sim.tensors import allocate, on_device, place

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CUDA_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ONLY_DESCRIBE = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "layout", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "stride", "dim", "numel", "element_size")),
}


@functools.cache
def _copies_placement(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


class _Placement(TorchFunctionMode):
    """Handles `device=` and `pin_memory=` before torch goes looking for a driver."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ONLY_DESCRIBE:
            return func(*args, **kwargs or {})
        if not local.is_in_runner:
            return self._call_deferring(func, args, kwargs)
        if (shortcut := SHORTCUTS.get(func)) and (
            result := shortcut(func, args, kwargs or {})
        ) is not None:
            return result
        torch._C._push_on_torch_dispatch_stack(_DEFERRAL)
        try:
            return self._call_deferring(func, args, kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _call_deferring(self, func: Any, args: Any, kwargs: Any) -> Any:
        local.temporaries = ()
        try:
            return self._call(func, args, kwargs)
        finally:
            local.temporaries = ()

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if _device.CURRENT_DEVICE and func in _device._device_constructors():
            kwargs = {"device": _device.CURRENT_DEVICE} | (kwargs or {})
        if rewrite := REWRITES.get(func):
            return rewrite(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        inherits = _copies_placement(name)
        if not (kwargs or inherits):
            return func(*args)
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            to_device = is_accelerator(kwargs["device"])
            kwargs["device"] = "cpu" if to_device else kwargs["device"]
        else:
            to_device = inherits and bool(args) and on_device(args[0])
        pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if (to_device or pinned) and isinstance(result, torch.Tensor):
            if result.layout is not torch.strided:
                raise active().refuse("a sparse tensor on the device")
            if not on_device(result):
                (allocate if "empty" in name else place)(
                    result, "device" if to_device else "pinned"
                )
        return result


@functools.cache
def _kind(operator: Any) -> str:
    name = operator._schema.name.partition("::")[2]
    if operator.namespace == "profiler":
        return "immediate"
    if operator.namespace != "aten":
        return "custom"
    if name in ("resize_", "resize_as_"):
        return "resize"
    if operator.has_kernel_for_dispatch_key(_COMPOSITE):
        return "composite"
    if name.startswith(("empty", "new_empty")):
        return "uninitialised"
    touches_no_bytes = operator.is_view or torch.Tag.inplace_view in operator.tags
    if touches_no_bytes or name in ("set_", "_unsafe_view"):
        return "immediate"
    return "factory" if _copies_placement(name) else "kernel"


def _keys_for(operator: Any) -> Any:
    """A CUDA kernel that is written in Python runs as it is. A compiled one cannot."""
    name = operator.name()
    if f"{name.replace('::', '/')}/CUDA" in torch.library._impls:
        return _CUDA_KEYS
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"):
        raise active().refuse(f"torch.ops.{name.replace('::', '.')}")
    return _CPU_KEYS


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
                return func.redispatch(_keys_for(func), *args, **kwargs)
        if kind == "composite":  # seen undecomposed under inference mode
            with self:
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if kind == "resize":
                return kernels.resize(args[0], getattr(args[1], "shape", args[1]), **kwargs)
            if kind == "uninitialised":
                return kernels.temporary(kernels.poison(func(*args, **kwargs)))
            if kind == "factory":
                return kernels.temporary(func(*args, **kwargs))
            if func is torch.ops.aten.copy_.default and any(map(on_device, args[:2])):
                kernels.move_temporaries(args[:2])
                return kernels.copy(active(), *args, **kwargs)
            return kernels.dispatch(active(), kernels.Call(func, args, kwargs))


_DEFERRAL = _Deferral()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Enters each of the two modes, unless it is on."""
    active_modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    with contextlib.ExitStack() as scope:
        for mode in (_Placement, _Deferral):
            if not any(isinstance(each, mode) for each in active_modes):
                scope.enter_context(mode())
        yield


def _switch_to(is_the_runner: bool) -> None:
    local.is_in_runner = is_the_runner
    if is_the_runner:
        torch._C._pop_torch_dispatch_stack(None)
    else:
        torch._C._push_on_torch_dispatch_stack(_DEFERRAL)


def call_as(is_the_runner: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call vLLM's model runner, or a connector's hook from within it. The runner runs without the
    dispatch mode, which would take much of a step's time only to pass its calls on."""
    if local.is_in_runner == is_the_runner:
        return function(*args, **kwargs)
    _switch_to(is_the_runner)
    try:
        return function(*args, **kwargs)
    finally:
        _switch_to(not is_the_runner)
