"""The functions of torch that move a tensor between host and device, or hand it to other code.
Left alone they would look for a driver, or take a simulated device tensor for a CPU one."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvconform.core import source
from kvconform.sim import kernels, tensors
from kvconform.sim.simulation import DEFAULT_STREAM, active, local
from kvconform.sim.tensors import allocate, is_pinned, on_device, raw

_BY_NUMPY = "races of pinned memory with its use through numpy, unless they gave wrong bytes"
_NESTED = (list, tuple, torch.Tensor)
_LEGACY_DEFAULT_STREAM, _NO_WAIT = 1, -1  # in DLPack


def is_accelerator(device: Any) -> bool:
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
    local.temporaries = ()  # whatever is on the host here is there on purpose
    with raw():
        result = kernels.poison(torch.empty_like(tensor, dtype=dtype))
    if to_device or non_blocking:  # torch pins the result of a non-blocking copy to the host
        allocate(result, "device" if to_device else "pinned")
    return torch.ops.aten.copy_(result, tensor, non_blocking)


def _to(tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if [type(argument) for argument in args[-2:]] == [bool, bool]:
        args, copy = args[:-1], args[-1]
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (torch.device(tensors.DEVICE.type, args[0]), *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return torch.empty_like(tensor, dtype=dtype, device=device)
    if device is not None and is_accelerator(device) != on_device(tensor):
        return _transfer(tensor, is_accelerator(device), dtype, non_blocking)
    memory_format = memory_format or torch.preserve_format
    return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **more: Any) -> Any:
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **more)


def _type(tensor: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **more: Any) -> Any:
    if dtype is None:
        with raw():
            name = tensor.type()
        return name.replace(".", f".{tensors.DEVICE.type}.") if on_device(tensor) else name
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype, non_blocking, **more)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    device = "cuda" if ".cuda." in name else "cpu"
    return _to(tensor, device, getattr(torch, name.rpartition(".")[2]).dtype, non_blocking, **more)


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    if on_device(tensor):
        raise RuntimeError(f"cannot pin '{_type(tensor)}' only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    with raw():
        pinned = allocate(torch.empty_like(tensor), "pinned")
    return pinned.copy_(tensor)


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    if on_device(tensor) and not force:
        raise TypeError(f"can't convert {tensors.DEVICE} device type tensor to numpy")
    host = _to(tensor, "cpu") if force else tensor
    if is_pinned(host) and source.is_for_an_own_package():
        active().cannot_see(_BY_NUMPY)
    with raw():
        return host.numpy(force=force)


def _tolist(tensor: torch.Tensor) -> Any:
    host = _to(tensor, "cpu").clone()  # the clone is a read that the race detector sees
    with raw():
        return host.tolist()


def _read_from_the_device(data: Any) -> Any:
    """torch reads the tensors within a list by their pointers."""
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], _NESTED)):
        return data
    return [
        _to(item, "cpu") if torch.is_tensor(item) else _read_from_the_device(item) for item in data
    ]


def _copy_each(targets: Any, origins: Any, non_blocking: bool = False) -> None:
    for target, origin in zip(targets, origins, strict=True):
        target.copy_(origin, non_blocking)


def _from_data(convert: Callable[..., Any], data: Any, **kwargs: Any) -> Any:
    device, pin_memory = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
    if not torch.is_tensor(data) and hasattr(data, "__cuda_array_interface__"):
        active().kept.append(data)  # torch keeps the object alive too, and with it the memory
        data = _at_a_device_address(data.__cuda_array_interface__)
    data = _read_from_the_device(data)
    with raw() if isinstance(data, list) and not data else contextlib.nullcontext():
        result = convert(data, **kwargs)  # vLLM makes an empty one whenever it needs a dtype's size
    if pin_memory:
        return _pin_memory(result)
    return result if device is None else _to(result, device)


def _at_a_device_address(interface: dict[str, Any]) -> torch.Tensor:
    address, dtype = interface["data"][0], np.dtype(interface["typestr"])
    reachable = active().device_memory, active().pinned_memory  # addressing is unified
    if not (ranges := next((each for each in reachable if each.covers(address)), None)):
        raise active().refuse("a tensor over device memory that it did not allocate")
    end = ranges.end_of(address)
    memory = (ctypes.c_ubyte * (end - address)).from_address(address)
    array = np.ndarray(interface["shape"], dtype, memory, strides=interface.get("strides"))
    with raw():
        tensor = torch.from_numpy(array)
    tensors.tag(tensor.untyped_storage(), "device")
    return tensor


def _array(tensor: torch.Tensor, dtype: Any = None) -> Any:
    return _numpy(tensor).astype(dtype, copy=False) if dtype else _numpy(tensor)


def _repr(tensor: Any, **kwargs: Any) -> str:
    host = _to(tensor, "cpu")
    with raw():
        return f"{host.__repr__(**kwargs)[:-1]}, device='{tensors.DEVICE}')"


def _format(tensor: torch.Tensor, spec: str) -> str:
    return format(_repr(tensor) if tensor.dim() else tensor.item(), spec)


def _deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    copied: torch.Tensor = memo.setdefault(id(tensor), tensor.detach().clone())
    return copied.requires_grad_(tensor.requires_grad)


def _to_dlpack(tensor: torch.Tensor, *, stream: int | None = _NO_WAIT, **versions: Any) -> Any:
    if stream != _NO_WAIT:
        handle = DEFAULT_STREAM if stream in (None, _LEGACY_DEFAULT_STREAM) else stream
        active().wait(handle, active().record(None))
    with raw():
        return torch._C._to_dlpack(tensor)


def _new(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    kwargs.pop("device", None)
    made = tensor.new(*args, **kwargs)
    return made if on_device(made) else tensors.place(made, "device")


def _on_the_device_only(method: Any, rewrite: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: (rewrite if on_device(tensor) else method)(
        tensor, *args, **kwargs
    )


_FOR_DEVICE_TENSORS: dict[Any, Callable[..., Any]] = {
    torch.Tensor.__repr__: _repr,
    torch.Tensor.__format__: _format,
    torch.Tensor.__deepcopy__: _deep_copy,
    torch.Tensor.__dlpack__: _to_dlpack,
    torch.Tensor.new: _new,
    torch.Tensor.share_memory_: lambda tensor: tensor,
    torch.Tensor.is_shared: lambda tensor: True,
}
REWRITES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.to: _to,
    torch.Tensor.cuda: _cuda,
    torch.Tensor.cpu: lambda tensor, **memory_format: _to(tensor, "cpu", **memory_format),
    torch.Tensor.pin_memory: _pin_memory,
    torch.Tensor.numpy: _numpy,
    torch.Tensor.__array__: _array,
    torch.Tensor.tolist: _tolist,
    torch._foreach_copy_: _copy_each,
    torch.Tensor.type: _type,
    torch.Tensor.type_as: _to,
    **{m: _on_the_device_only(m, rewrite) for m, rewrite in _FOR_DEVICE_TENSORS.items()},
    **{f: functools.partial(_from_data, f) for f in (torch.tensor, torch.as_tensor, torch.asarray)},
}


def install() -> None:
    from_capsule = torch._C._from_dlpack

    def from_dlpack(capsule: Any) -> torch.Tensor:
        tensor: torch.Tensor = from_capsule(capsule)
        if local.simulation and local.simulation.device_memory.covers(tensor.data_ptr()):
            tensors.tag(tensor.untyped_storage(), "device")
        return tensor

    vars(torch._C).update(_from_dlpack=from_dlpack)
