"""A device tensor is a CPU tensor whose storage carries a tag.

Tagging the storage lets views, `set_` and `param.data = ...` follow by themselves, and keeps
`data_ptr()` real. Tensor subclasses and PrivateUse1 back ends have null pointers.
"""

from typing import Any, Literal

import numpy as np
import torch

from kvconform.core import source
from kvconform.sim.simulation import active, local
from kvconform.trace import NotPortable, Span

DEVICE = torch.device("cuda", 0)
"""Set once, by `install`."""
Placement = Literal["device", "pinned"]
_TAG = "_kvconform_placement"
_real_device: Any = torch._C.TensorBase.device


class raw:
    """Run torch operations at once, unseen by the simulator. A class, since it is entered often."""

    __slots__ = "_dispatch", "_function"

    def __enter__(self) -> None:
        self._function = torch._C.DisableTorchFunction()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._function.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._dispatch.__exit__(*exception)
        self._function.__exit__(*exception)


def _placement(tensor: torch.Tensor) -> str | None:
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided:
            return None
        return getattr(tensor.untyped_storage(), _TAG, None)


def place(tensor: torch.Tensor, placement: Placement) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        place_storage(tensor.untyped_storage(), placement)
    return tensor


def _allocating_line() -> source.Site | None:
    return None if local.is_in_runner else source.caller()


def place_storage(storage: torch.UntypedStorage, placement: Placement) -> None:
    simulation, size = active(), storage.nbytes()
    if getattr(storage, _TAG, None) and size and simulation.allocator.of(storage):
        return
    ranges = simulation.device_memory if placement == "device" else simulation.pinned_memory
    if size:
        ranges.add(storage.data_ptr(), size)
    if size and (site := _allocating_line()):
        pool = simulation.pool(placement == "pinned")
        tag(simulation.allocator.add(storage, pool, site).alias, placement)
    else:
        simulation.kept.append(storage)
    tag(storage, placement)


def tag(storage: torch.UntypedStorage, placement: Placement) -> None:
    setattr(storage, _TAG, placement)


def allocate(fresh: torch.Tensor, placement: Placement) -> torch.Tensor:
    """`place` for a tensor whose contents do not matter, which may so get used memory."""
    if site := _allocating_line():
        simulation = active()
        with raw():
            pool, size = simulation.pool(placement == "pinned"), fresh.untyped_storage().nbytes()
            if used := simulation.allocator.reuse(pool, size, site):
                tag(used.storage, placement)
                tag(used.alias, placement)
                return fresh.set_(used.storage, 0, fresh.shape, fresh.stride())
    return place(fresh, placement)


def for_later(tensor: torch.Tensor) -> torch.Tensor:
    """What a pending operation holds. Like a kernel's pointer, it does not keep the memory from
    being freed, and does not follow `param.data = x`."""
    with raw():
        is_plain = tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())
        allocation = is_plain and active().allocator.of(tensor.untyped_storage())
        if not allocation:
            return tensor.detach()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(allocation.alias, *geometry)


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if not on_device(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with a CPU tensor")
    active().allocator.protect(tensor.untyped_storage(), stream.stream_id)


def seen_from_the_device(pinned: torch.Tensor) -> torch.Tensor:
    """Unified addressing: the same bytes, under a second storage that is on the device."""
    with raw():
        view = torch.from_numpy(pinned.numpy())
        tag(view.untyped_storage(), "device")
        active().kept.append(view.untyped_storage())
    return view


def on_device(tensor: torch.Tensor) -> bool:
    return _placement(tensor) == "device"


def is_device_storage(storage: torch.UntypedStorage) -> bool:
    return getattr(storage, _TAG, None) == "device"


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    if _placement(tensor) == "pinned":
        return True
    pinned = local.simulation and not on_device(tensor) and local.simulation.pinned_memory
    return bool(pinned and tensor.layout is torch.strided and pinned.covers(tensor.data_ptr()))


def element_offsets(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape that holds each element's distance from the first."""
    extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.arange(extent).as_strided(tensor.shape, tensor.stride())


def spans(tensor: torch.Tensor, offsets: torch.Tensor | None = None) -> list[Span]:
    """The exact bytes of a tensor, or of its elements at `offsets`.

    A bounding box would make neighbouring blocks of a strided cache race with each other.
    """
    if not tensor.numel() or (offsets is not None and not offsets.numel()):
        return []
    base, size = tensor.data_ptr(), tensor.element_size()
    if offsets is None:
        if tensor.is_contiguous():
            return [(base, base + tensor.numel() * size)]
        offsets = element_offsets(tensor)
    ordered = np.unique(offsets.numpy())
    gaps = np.flatnonzero(np.diff(ordered) > 1)
    starts = base + size * ordered[np.append(0, gaps + 1)]
    ends = base + size * (ordered[np.append(gaps, -1)] + 1)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _device(tensor: torch.Tensor) -> torch.device:
    if on_device(tensor):
        return DEVICE
    with torch._C.DisableTorchFunction():
        return _real_device.__get__(tensor)  # type: ignore[no-any-return]


def require_cuda(call: str) -> None:
    """For what only an NVIDIA GPU has."""
    if DEVICE.type != "cuda":
        active().trace.emit(NotPortable(call, source.caller()))
        raise RuntimeError(f"{call} needs CUDA, and the device is {DEVICE}")


def install(device_type: str) -> None:
    global DEVICE
    DEVICE = torch.device(device_type, 0)
    # On the class rather than in a mode, so that it also holds inside custom operators.
    overrides = {
        "device": property(_device),
        "is_cuda": property(lambda tensor: _device(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: _device(tensor).type == "cpu"),
        "get_device": lambda tensor: 0 if on_device(tensor) else -1,
        "is_pinned": is_pinned,
        "record_stream": record_stream,
    }
    for name, override in overrides.items():
        setattr(torch.Tensor, name, override)
