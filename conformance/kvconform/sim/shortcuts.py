"""The torch calls that vLLM's model runner makes most, run at once on its own buffers.

The dispatch mode would do the same with them, at several times the cost. A shortcut returns None
for a call that touches the KV cache or may wait for the device, which that mode then takes.
"""

from collections.abc import Callable
from typing import Any

import torch

from kvconform.sim import kernels, tensors
from kvconform.sim.simulation import active
from kvconform.sim.tensors import on_device, place

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def _as_it_is(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    return func(*args, **kwargs)


def _is_a_view(index: Any) -> bool:
    return all(map(_is_a_view, index)) if type(index) is tuple else type(index) in (slice, int)


def _get_item(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    return func(*args) if _is_a_view(args[1]) else None


def _on_the_host(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    return None if len(args) > 1 or kwargs or on_device(args[0]) else func(*args)


def _make(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    device = kwargs.get("device")
    if not (to_device := device == tensors.DEVICE) and device != "cpu":
        return None
    made = func(*args, **kwargs | {"device": "cpu", "pin_memory": False})
    if func is torch.empty:
        kernels.poison(made)
    if to_device or kwargs.get("pin_memory"):
        place(made, "device" if to_device else "pinned")
    return made


def _empty_like(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    is_plain = len(args) == 1 and not kwargs and on_device(args[0])
    return place(kernels.poison(func(*args)), "device") if is_plain else None


def _write(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    origin = args[-1] if isinstance(args[-1], torch.Tensor) else args[0]
    may_wait = not kwargs.get("non_blocking") and on_device(args[0]) != on_device(origin)
    if len(args) != 2 or may_wait or kernels.touches_kv_cache(active(), args):
        return None
    return func(*args, **kwargs)


def _transfer(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    tensor, device = args[0], kwargs.get("device", args[-1])
    to_device = not on_device(tensor)
    is_across = type(device) in (str, torch.device) and device == (
        tensors.DEVICE if to_device else "cpu"
    )
    if not (is_across and kwargs.get("non_blocking")) or kernels.touches_kv_cache(active(), args):
        return None
    copy = tensor.to(kwargs.get("dtype") or tensor.dtype, copy=True)
    return place(copy, "device" if to_device else "pinned")


SHORTCUTS: dict[Any, Callable[[Any, Arguments, Keywords], Any]] = {
    **dict.fromkeys(
        (torch.Tensor.unbind, torch.Tensor.view, torch.Tensor.data_ptr, torch.Tensor.__len__),
        _as_it_is,
    ),
    torch.Tensor.__getitem__: _get_item,
    **dict.fromkeys((torch.Tensor.numpy, torch.Tensor.max, torch.Tensor.item), _on_the_host),
    **dict.fromkeys((torch.empty, torch.zeros, torch.arange), _make),
    **dict.fromkeys((torch.Tensor.copy_, torch.Tensor.fill_), _write),
    torch.empty_like: _empty_like,
    torch.Tensor.to: _transfer,
}
