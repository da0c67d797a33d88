"""Turns an ATen operator on device memory into an entry on the current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kvconform.core import source
from kvconform.sim import tensors
from kvconform.sim.simulation import DeviceError, Footprint, Simulation
from kvconform.sim.tensors import element_offsets, is_pinned, on_device, place, raw, spans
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
        self._given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        # `param.data = x` may rebind a tensor object before the stream reaches this call.
        self.arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, self._given)
        self._written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        self.writes = _tensors([self.arguments.get(name) for name in self._written])
        _require_writable(_tensors([self._given.get(name) for name in self._written]))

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
        results = tuple(self._given[name] for name in self._written)
        if not self.operator._schema.returns:
            return None
        return results[0] if len(results) == 1 else results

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


def dispatch(simulation: Simulation, call: Call) -> Any:
    used = call.reads + call.writes
    simulation.kept += used
    if not any(map(on_device, used)):
        result = simulation.run_on_host(call.name, call.run, call.footprint)
        return call.in_place_result() if call.writes else result
    simulation.point()
    if call.name in _TAKE_HOST_INDICES and on_device(call.arguments["self"]):
        call.move_indices(simulation)
    if any(t.dim() and not on_device(t) for t in call.reads + call.writes):
        raise DeviceError(f"Expected all tensors of {call.name} to be on the same device")
    launch = functools.partial(simulation.launch, call.name, site=source.caller())
    if call.needs_values():
        return _run_and_wait(simulation, call, launch)
    if call.writes:
        launch(call.run, call.footprint)
        return call.in_place_result()
    return _run_later(call, launch)


def touches_kv_cache(simulation: Simulation, arguments: Any) -> bool:
    return any(simulation.kv_cache.covers(tensor.data_ptr()) for tensor in _tensors(arguments))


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


def _run_later(call: Call, launch: Launch) -> Any:
    """Hand out poisoned outputs now, and fill them when the stream gets there."""

    def like(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    stand_ins = tree_map_only(torch.Tensor, lambda tensor: like(tensor, "meta"), call.arguments)
    stand_ins |= {"device": torch.device("meta")} if "device" in stand_ins else {}
    shapes = call.run(**stand_ins)
    result = tree_map_only(torch.Tensor, lambda t: place(poison(like(t, "cpu")), "device"), shapes)
    outputs = [tensor.detach() for tensor in _tensors(result)]
    in_inference_mode = torch.is_inference_mode_enabled()

    def run() -> None:
        with _as_launched(in_inference_mode):
            for output, value in zip(outputs, _tensors(call.run()), strict=True):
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
    into, out_of = target.detach(), origin.detach().expand_as(target)  # raises now, as CUDA does
    simulation.kept += into, out_of
    reads, writes = spans(origin), spans(target)
    direction: Role | None = None
    if on_device(origin) != on_device(target):
        direction = "store" if on_device(origin) else "load"
    label = f"a {direction or 'device'} copy"
    host = (origin, reads) if direction == "load" else (target, writes)
    is_pageable = direction and _is_pageable(*host)
    if direction == "load" and is_pageable:
        # The driver stages pageable memory before it returns; only the write comes later.
        out_of = simulation.run_on_host(label, out_of.clone, lambda: (reads, ()))
        reads = []

    in_inference_mode = torch.is_inference_mode_enabled()
    _require_writable([target])

    def run() -> None:
        with _as_launched(in_inference_mode):
            torch.ops.aten.copy_(into, out_of)

    footprint = reads, writes
    simulation.launch(label, run, lambda: footprint, site=source.caller(), direction=direction)
    # torch_npu waits for the stream after a pageable copy, which can hide a race that CUDA has.
    waits_anyway = tensors.DEVICE.type == "npu" and is_pageable
    if direction and (waits_anyway or not non_blocking):
        simulation.synchronize(simulation.record(None))
    return target
