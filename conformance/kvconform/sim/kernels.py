"""Turns an ATen operator on device memory into an entry on the current stream."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kvconform.core import source
from kvconform.core.errors import Unmodelled
from kvconform.sim import tensors
from kvconform.sim.simulation import DeviceError, Footprint, Simulation, active, local
from kvconform.sim.tensors import (
    allocate,
    element_offsets,
    for_later,
    is_pinned,
    on_device,
    place,
    raw,
    spans,
)
from kvconform.trace import Role, Span

_GATHERS = {"aten::index", "aten::index_select", "aten::gather", "aten::take"}
_SCATTERS = {
    "aten::index_put_",
    "aten::_index_put_impl_",
    "aten::index_copy_",
    "aten::index_fill_",
    "aten::scatter_",
}
_TAKE_HOST_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
_SCATTERED_VALUES = {"values", "value", "source", "src"}
_WAIT_FOR_A_SHAPE = {torch.ops.aten.nonzero.default, torch.ops.aten.masked_select.default}
_MAX_POISONED_BYTES = 1 << 26


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fill fresh memory, whose orphans could pass for valid KV and differ between replays."""
    storage = tensor.untyped_storage()
    if storage.data_ptr():
        ctypes.memset(storage.data_ptr(), 0xFF, min(storage.nbytes(), _MAX_POISONED_BYTES))
    return tensor


def _tensors(value: Any) -> list[torch.Tensor]:
    """Operators' arguments nest only in lists, and torch's pytrees are slow."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _all_spans(operands: Iterable[torch.Tensor]) -> list[Span]:
    return [span for tensor in operands for span in spans(tensor)]


@contextlib.contextmanager
def _as_launched(in_inference_mode: bool) -> Iterator[None]:
    """An operation runs on whichever thread steps its stream, in whatever mode that one is."""
    with torch._C._InferenceMode(in_inference_mode), raw():
        yield


def _require_writable(targets: Iterable[torch.Tensor]) -> None:
    """torch raises this at the call, which the stream would reach too late."""
    if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in targets):
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed."
        )


class Call:
    """One call of an operator, with its arguments by name."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self.name: str = operator._schema.name
        parameters = operator._schema.arguments
        given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        self.arguments = tree_map_only(torch.Tensor, for_later, given)
        self._written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        self.writes = _tensors([self.arguments.get(name) for name in self._written])
        self._results = [given.get(name) for name in self._written]
        self.outs = [p.name for p in parameters if p.is_out]
        _require_writable(_tensors(self._results))

    @property
    def reads(self) -> list[torch.Tensor]:
        return _tensors([v for k, v in self.arguments.items() if k not in self._written])

    def move_indices(self, simulation: Simulation) -> None:
        """torch brings an index from the host by a blocking copy, before it launches anything."""

        def moved(index: torch.Tensor) -> torch.Tensor:
            if on_device(index):
                return index
            with raw():
                target = place(torch.empty_like(index), "device")
            return copy(simulation, target, index)

        self.arguments["indices"] = tree_map_only(torch.Tensor, moved, self.arguments["indices"])

    def run(self, /, **replaced: Any) -> Any:
        with _as_launched(self._in_inference_mode):
            return self.operator(**self.arguments | replaced)

    def in_place_result(self) -> Any:
        """Asked once, so that the call no longer keeps the subject's tensors alive."""
        results, self._results = tuple(self._results), []
        if not self.operator._schema.returns:
            return None
        return results[0] if len(results) == 1 else results

    @property
    def returns_what_it_writes(self) -> bool:
        return bool(self.writes) and all(r.alias_info for r in self.operator._schema.returns)

    def predict(self) -> Any:
        """A result of the right shapes, or the error that the arguments deserve."""

        def on(device: str) -> Any:
            def like(t: torch.Tensor) -> torch.Tensor:
                stand_in = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)
                if device == "cpu":
                    ctypes.memset(stand_in.data_ptr(), 0, stand_in.untyped_storage().nbytes())
                return stand_in

            with raw():
                stand_ins = tree_map_only(torch.Tensor, like, self.arguments)
            return self.run(**stand_ins | ({"device": device} if "device" in stand_ins else {}))

        try:
            return on("meta")
        except Exception:  # it may only lack a kernel for shapes
            pass
        return on("cpu")

    def size_outs(self) -> None:
        """torch resizes an `out=` argument at the call."""
        if not self.outs or all(tensor.numel() for tensor in self.writes):
            return
        for out, shaped in zip(_tensors(self._results), _tensors(self.predict()), strict=False):
            if out.shape != shaped.shape:
                resize(out, shaped.shape)
        written = dict(zip(self._written, self._results, strict=True))
        self.arguments |= tree_map_only(torch.Tensor, for_later, written)
        self.writes = _tensors([self.arguments[name] for name in self._written])

    def needs_values(self) -> bool:
        """Whether the host must wait for the device to learn the result or its shape."""
        if self.name == "aten::index":
            return any(index.dtype is torch.bool for index in _tensors(self.arguments["indices"]))
        tags = self.operator.tags
        return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags

    def footprint(self, outputs: Iterable[torch.Tensor] = ()) -> tuple[list[Span], list[Span]]:
        with raw():
            indexed = self.arguments.get("self")
            if self.name in _GATHERS and not self.writes and indexed.numel():
                offsets = self.run(self=element_offsets(indexed))
                return spans(indexed, offsets) + _all_spans(self.reads[1:]), _all_spans(outputs)
            if self.name in _SCATTERS and indexed.numel():
                return _all_spans(self.reads), spans(indexed, self._scattered_offsets(indexed))
            return _all_spans(self.reads), _all_spans([*self.writes, *outputs])

    def _scattered_offsets(self, target: torch.Tensor) -> torch.Tensor:
        ones = {
            name: torch.ones(value.shape) if isinstance(value, torch.Tensor) else 1
            for name, value in self.arguments.items()
            if name in _SCATTERED_VALUES
        }
        return element_offsets(target)[self.run(self=torch.zeros(target.shape), **ones) != 0]


def temporary(result: Any) -> Any:
    made = (tensor for tensor in _tensors(result) if tensor.layout is torch.strided)
    local.temporaries += tuple(tensor.untyped_storage() for tensor in made)
    return result


def move_temporaries(operands: Iterable[torch.Tensor]) -> None:
    for tensor in operands if local.temporaries else ():
        if tensor.layout is torch.strided and tensor.untyped_storage() in local.temporaries:
            place(tensor, "device")


def _keep(simulation: Simulation, operands: Iterable[torch.Tensor]) -> None:
    """Not one that borrows its memory from an array or a mapping, which could then be neither
    resized nor closed. Such a storage is not resizable."""
    with raw():
        simulation.kept += [
            tensor
            for tensor in operands
            if tensor.layout is not torch.strided or tensor.untyped_storage().resizable()
        ]


def dispatch(simulation: Simulation, call: Call) -> Any:
    used = call.reads + call.writes
    _keep(simulation, used)
    if not any(map(on_device, used)):
        call.size_outs()
        result = simulation.run_on_host(call.name, call.run, call.footprint)
        return call.in_place_result() if call.returns_what_it_writes else temporary(result)
    move_temporaries(used)
    if any(tensor.layout is not torch.strided for tensor in used):
        raise simulation.refuse(f"{call.name} on a sparse tensor")
    simulation.point()
    if call.name in _TAKE_HOST_INDICES and on_device(call.arguments["self"]):
        call.move_indices(simulation)
    if any(t.dim() and not on_device(t) for t in call.reads + call.writes):
        raise DeviceError(f"Expected all tensors of {call.name} to be on the same device")
    launch = functools.partial(simulation.launch, call.name, site=source.caller())
    if call.needs_values():
        if call.outs:
            raise simulation.refuse(f"{call.name} with out=")
        return _run_and_wait(simulation, call, launch)
    if call.returns_what_it_writes:
        call.size_outs()
        launch(call.run, call.footprint)
        return call.in_place_result()
    return _run_later(simulation, call, launch)


def resize(tensor: torch.Tensor, shape: Any, **memory_format: Any) -> torch.Tensor:
    """A device tensor that grows gets new memory, and its bytes follow in stream order."""
    with raw():
        needed = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
        old = tensor.untyped_storage()
        if on_device(tensor) and needed > old.nbytes():
            larger = allocate(poison(torch.empty(needed, dtype=torch.uint8)), "device")
            if old.nbytes():
                copy(active(), larger[: old.nbytes()], torch.empty(0, dtype=torch.uint8).set_(old))
            tensor.set_(larger.untyped_storage(), tensor.storage_offset(), (0,))  # type: ignore[call-overload]
        return tensor.resize_(shape, **memory_format)


def touches_kv_cache(simulation: Simulation, arguments: Any) -> bool:
    covers = simulation.kv_cache.covers
    for value in arguments:
        if isinstance(value, torch.Tensor):
            if covers(value.data_ptr()):
                return True
        elif isinstance(value, list | tuple) and touches_kv_cache(simulation, value):
            return True
    return False


def run_at_once(simulation: Simulation, operator: Any, args: Any, kwargs: Any) -> Any:
    """For the model runner's own buffers. The host still waits wherever it would."""
    result, operands = operator(*args, **kwargs), _tensors(args)
    if not any(map(on_device, operands)):
        return result
    if operator is torch.ops.aten.copy_.default:
        waits = not all(map(on_device, operands)) and not any((*args[2:], *kwargs.values()))
    else:
        waits = not _tensors(result) or operator in _WAIT_FOR_A_SHAPE
        for tensor in _tensors(result):
            if not on_device(tensor):
                place(tensor, "device")
    if waits:
        simulation.synchronize(simulation.record(None))
    return result


Launch = Callable[[Callable[[], object], Footprint], object]


def _run_and_wait(simulation: Simulation, call: Call, launch: Launch) -> Any:
    results: list[Any] = []
    launch(lambda: results.append(call.run()), call.footprint)
    simulation.synchronize(simulation.record(None))
    if not results:
        raise DeviceError(f"CUDA error: device-side assert triggered in {call.name}")
    return tree_map_only(torch.Tensor, lambda tensor: place(tensor, "device"), results[0])


def _run_later(simulation: Simulation, call: Call, launch: Launch) -> Any:
    """Hand out the outputs now, and fill them when the stream gets there."""

    def output_like(t: torch.Tensor) -> torch.Tensor:
        if t.layout is not torch.strided:
            raise simulation.refuse(f"{call.name}, which makes a sparse tensor")
        with raw():
            return allocate(
                poison(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)), "device"
            )

    result = tree_map_only(torch.Tensor, output_like, call.predict())
    outputs = [for_later(tensor) for tensor in _tensors(result)]
    in_inference_mode = torch.is_inference_mode_enabled()

    def run() -> None:
        with _as_launched(in_inference_mode):
            values = _tensors(call.run())
            if [value.shape for value in values] != [output.shape for output in outputs]:
                raise Unmodelled(f"kvconform does not model the shapes that {call.name} gives")
            for output, value in zip(outputs, values, strict=True):
                torch.ops.aten.copy_(output, value)

    launch(run, lambda: call.footprint(outputs))
    return result


def _is_pageable(host: torch.Tensor, its_spans: list[Span]) -> bool:
    """torch gathers or scatters a strided tensor on the host, by way of a pageable temporary."""
    return len(its_spans) > 1 or not is_pinned(host)


def copy(
    simulation: Simulation, target: torch.Tensor, origin: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """`copy_` with an end on the device."""
    simulation.point()
    into, out_of = for_later(target), for_later(origin)
    out_of = out_of.expand_as(target)  # raises now, as on CUDA
    _keep(simulation, [into, out_of])
    reads, writes = spans(origin), spans(target)
    direction: Role | None = None
    if on_device(origin) != on_device(target):
        direction = "store" if on_device(origin) else "load"
    label = f"a {direction or 'device'} copy"
    host = (origin, reads) if direction == "load" else (target, writes)
    is_pageable = direction and _is_pageable(*host)
    if direction and simulation.capture and not is_pinned(host[0]):
        raise DeviceError("torch copies only pinned host memory while a CUDA graph is captured")
    if direction == "load" and is_pageable:
        # The driver stages pageable memory before it returns; only the write comes later.
        out_of = simulation.run_on_host(label, out_of.clone, lambda: (reads, ()))
        reads = []
    elif direction:  # torch tells the allocator of pinned memory about its own copies
        simulation.allocator.protect(host[0].untyped_storage(), simulation.stream().actor)

    in_inference_mode = torch.is_inference_mode_enabled()
    _require_writable([target])

    def run() -> None:
        with _as_launched(in_inference_mode):
            torch.ops.aten.copy_(into, out_of)

    footprint = reads, writes
    simulation.launch(
        label,
        run,
        lambda: footprint,
        site=source.caller(),
        direction=direction,
        is_pinned=is_pinned(host[0]) if direction and non_blocking else None,
    )
    # torch_npu waits for the stream after a pageable copy, which can hide a race that CUDA has.
    waits_anyway = tensors.DEVICE.type == "npu" and is_pageable
    if direction and (waits_anyway or not non_blocking):
        simulation.synchronize(simulation.record(None))
    return target
