"""`UntypedStorage` on the device, through which `torch.save`, `torch.load` and pickle go."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvconform.sim import kernels, tensors
from kvconform.sim.methods import is_accelerator
from kvconform.sim.modes import intercepting
from kvconform.sim.simulation import active, local
from kvconform.sim.tensors import is_device_storage, raw

Storage = torch.UntypedStorage
_base: Any = torch._C.StorageBase


@contextlib.contextmanager
def _as_bytes(*storages: Storage) -> Iterator[list[torch.Tensor]]:
    """Callers may be within a handler of the simulator's modes, where those are off."""
    with raw():
        views = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages]
    with intercepting():
        yield views


def _by_tensor(method: str) -> Callable[..., Storage]:
    def call(storage: Storage, *args: Any, **kwargs: Any) -> Storage:
        with _as_bytes(storage) as [view]:
            result: torch.Tensor = getattr(view, method)(*args, **kwargs)
            return result.untyped_storage()

    return call


def _copy(target: Storage, origin: Any, non_blocking: bool | None = False) -> Storage:
    with _as_bytes(target, origin.untyped()) as [into, out_of]:
        into.copy_(out_of, bool(non_blocking))
    return target


def _item(storage: Storage, index: int | slice) -> Any:
    if isinstance(index, slice):
        tensors.tag(part := _base.__getitem__(storage, index), "device")
        return part
    with _as_bytes(storage) as [view]:
        return view[index].item()


def _set_item(storage: Storage, index: int | slice, value: int) -> None:
    with _as_bytes(storage) as [view]:
        view[index].fill_(value)


def _resize(storage: Storage, size: int) -> Storage:
    simulation = active()
    simulation.synchronize_device()  # pending operations would write to the memory that goes
    simulation.allocator.forget(storage)
    simulation.device_memory.remove(storage.data_ptr())
    simulation.kept.append(storage)
    _base.resize_(storage, size)
    if size:
        simulation.device_memory.add(storage.data_ptr(), size)
    return storage


def _set_from_file(storage: Storage, *args: Any) -> Storage:
    host = Storage(storage.nbytes())
    host._set_from_file(*args)
    return _copy(storage, host)


def _make(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if not (local.simulation and device is not None and is_accelerator(device)):
        return _base.__new__(cls, *args, **kwargs, **{} if device is None else {"device": device})
    storage = _base.__new__(cls, *args, **kwargs)
    if not any(isinstance(argument, list | tuple) for argument in args):
        with _as_bytes(storage) as [view]:
            kernels.poison(view)
    tensors.place_storage(storage, "device")
    return storage


_ON_THE_DEVICE: dict[str, Callable[..., Any]] = {
    **{name: _by_tensor(name) for name in ("cpu", "clone", "fill_")},
    "__getitem__": _item,
    "__setitem__": _set_item,
    "resize_": _resize,
    "new": lambda storage: _make(Storage, device=tensors.DEVICE),
    "is_shared": lambda storage: True,
    "share_memory_": lambda storage: storage,
    "_write_file": lambda storage, *args: storage.cpu()._write_file(*args),
    "_set_from_file": _set_from_file,
}


def _override(name: str, simulated: Callable[..., Any], applies: Callable[..., Any]) -> None:
    original = getattr(Storage, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return (simulated if local.simulation and applies(*args) else original)(*args, **kwargs)

    setattr(Storage, name, method)


def install() -> None:
    for name, simulated in _ON_THE_DEVICE.items():
        _override(name, simulated, lambda storage, *args: is_device_storage(storage))
    for name in ("to", "cuda", "pin_memory"):
        _override(name, _by_tensor(name), lambda *args: True)
    _override("copy_", _copy, lambda *args: any(map(is_device_storage, args[:2])))
    device = property(lambda s: tensors.DEVICE if is_device_storage(s) else _base.device.__get__(s))
    for name, member in {"device": device, "__new__": staticmethod(_make)}.items():
        setattr(Storage, name, member)
