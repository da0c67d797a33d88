"""Streams, events and the functions that torch's `cuda` and `npu` modules have in common."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch.multiprocessing import reductions

from kvconform.core import source
from kvconform.sim import graphs, libraries, tensors
from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import DEFAULT_STREAM, active, local, unpooled_handles
from kvconform.sim.streams import Mark
from kvconform.trace import Recorded

TOTAL_MEMORY = 1 << 36
_event_ids = itertools.count(1)
_NAMES_OF = {
    name: {n for n in (*dir(getattr(torch, name)), *dir(getattr(torch.cuda, name))) if n[0] != "_"}
    for name in ("Stream", "Event")
}


class Stream:
    """Only a handle, so that a stream kept in a global still works in the next example."""

    device_index = 0

    def __init__(
        self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **kind: Any
    ) -> None:
        handle = stream_id
        if handle is None:
            simulation = local.simulation
            handle = (
                simulation.new_stream_handle(priority) if simulation else next(unpooled_handles)
            )
        self.stream_id = self.native_handle = handle
        self.device = tensors.DEVICE
        self.priority = priority
        self._outer: list[Stream] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        tensors.require_cuda("torch.cuda.Stream.priority_range")
        return 0, -3

    @property
    def cuda_stream(self) -> int:
        tensors.require_cuda("torch.cuda.Stream.cuda_stream")
        return self.stream_id

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return active().query(active().record(self.stream_id))

    def synchronize(self) -> None:
        active().synchronize(active().record(self.stream_id))

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __getattr__(self, name: str) -> Any:
        if name in _NAMES_OF["Stream"]:
            raise active().refuse(f"Stream.{name}")
        raise AttributeError(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        super().__init__(stream_id=stream_ptr)


class Event:
    device = property(lambda self: tensors.DEVICE)
    from_ipc_handle = staticmethod(unmodelled("Event.from_ipc_handle"))
    ipc_handle = unmodelled("Event.ipc_handle")

    def __init__(
        self, *args: Any, enable_timing: bool = False, interprocess: bool = False, **kwargs: Any
    ) -> None:
        """The first argument is `enable_timing` for CUDA's class, and a device for the generic."""
        self._is_timed = enable_timing or any(arg is True for arg in args[:1])
        if interprocess:
            raise active().refuse("Event(interprocess=True)")
        self._id = next(_event_ids)
        self._latest: Mark | None = None
        self._captured: graphs.CapturedRecord | None = None

    def _mark(self) -> Mark | None:
        """None if there is nothing to wait for: never recorded, or in an earlier example."""
        simulation, mark = local.simulation, self._latest
        return mark if mark and simulation and simulation.owns(mark) else None

    def record(self, stream: Stream | None = None) -> None:
        simulation = active()
        simulation.point()
        handle, capture = stream.stream_id if stream else None, simulation.capture
        if capture and capture.takes(queue := simulation.stream(handle)):
            self._latest, self._captured = None, capture.record(queue)
            return
        self._latest, self._captured = simulation.record(handle), None
        simulation.trace.emit(Recorded(self._id, source.caller(), self._latest.stream.name))

    def wait(self, stream: Stream | None = None) -> None:
        active().point()
        handle = stream.stream_id if stream else None
        record = self._captured or self._mark()  # the current one, not the one at the stream's turn
        if record and not graphs.wait_for(active(), handle, record):
            active().wait(handle, cast(Mark, record), self._id)

    def query(self) -> bool:
        mark = self._mark()
        return active().query(mark) if mark else True

    def synchronize(self) -> None:
        if mark := self._mark():
            active().synchronize(mark, self._id)

    def elapsed_time(self, end_event: Event) -> float:
        """Operations take no virtual time. One millisecond keeps subjects' rates finite."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not all(mark and mark.reached() for mark in (self._mark(), end_event._mark())):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1.0

    def new_handle(self) -> int:
        active().events[self._id] = self
        return self._id

    @property
    def cuda_event(self) -> int:
        """Good only for the simulator's CUDA library. Native code would wait on it unseen."""
        if not libraries.Use.of_cuda:
            raise active().refuse("Event.cuda_event")
        return self.new_handle()

    def __getattr__(self, name: str) -> Any:
        if name == "npu_event" or name in _NAMES_OF["Event"]:
            raise active().refuse(f"Event.{name}")
        raise AttributeError(name)


def current_stream(device: Any = None) -> Stream:
    return Stream(stream_id=active().scheduler.current.stream_handle)


def set_stream(stream: Stream) -> None:
    active().scheduler.current.stream_handle = stream.stream_id


@contextlib.contextmanager
def _use_stream(stream: Stream | None) -> Iterator[None]:
    """Through `torch.cuda.set_stream`, as in torch, since vLLM wraps that to follow the stream."""
    outer = current_stream()
    torch.cuda.set_stream(cast(Any, stream or outer))
    try:
        yield
    finally:
        torch.cuda.set_stream(cast(Any, outer))


def _current_device() -> int:
    """Each rank has its own index, although all their tensors say that they are on device 0."""
    return active().scheduler.current.rank


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _is_capturing() -> bool:
    capture = active().capture
    return bool(capture and capture.takes(active().stream()))


def _empty_cache() -> None:
    if active().allocator.release_free():
        active().synchronize_device()  # as freeing memory does


_ON_ANY_ACCELERATOR: dict[str, Callable[..., Any]] = {
    "current_stream": current_stream,
    "set_stream": set_stream,
    "synchronize": lambda *args, **kwargs: active().synchronize_device(),
    "is_available": returning(True),
    "device_count": returning(1),
    "empty_cache": _empty_cache,
    "memory_allocated": returning(0),
    "memory_reserved": returning(0),
    "max_memory_allocated": returning(0),
    "max_memory_reserved": returning(0),
    "reset_peak_memory_stats": returning(None),
    "memory_stats": lambda *args, **kwargs: collections.defaultdict(int),
}
DEVICE_MODULE: dict[str, Callable[..., Any]] = _ON_ANY_ACCELERATOR | {
    "stream": _use_stream,
    "default_stream": lambda *args, **kwargs: Stream(stream_id=DEFAULT_STREAM),
    "current_device": _current_device,
    "set_device": returning(None),
    "get_device_name": returning("kvconform's simulator"),
    "is_current_stream_capturing": _is_capturing,
    "mem_get_info": returning((TOTAL_MEMORY, TOTAL_MEMORY)),
}
_ACCELERATOR: dict[str, Callable[..., Any]] = _ON_ANY_ACCELERATOR | {
    "current_accelerator": lambda *args, **kwargs: torch.device(tensors.DEVICE.type),
    "current_device_index": _current_device,
    "set_device_index": returning(None),
    "get_memory_info": returning((TOTAL_MEMORY, TOTAL_MEMORY)),
}
# These say only that no driver has been started, which is true.
_UNTOUCHED = {"is_initialized", "classproperty"}
_PROBES = {
    "is_available",
    "device_count",
    "get_device_name",
    "get_device_capability",
    "get_device_properties",
    "current_accelerator",
}
_UNMODELLED_CLASSES = ("CUDAGraph", "graph", "MemPool")

Refusal = Callable[[str], Callable[..., Any]]
"""Makes the function that stands in for the named one, and raises."""


def asker_sees_the_device() -> bool:
    """For a function that is called outside an example, mostly by an import. torch and vLLM would
    go on to load their kernels, but a connector would settle for a path that no user runs."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in source.own_packages


def _in_examples(original: Callable[..., Any], simulated: Callable[..., Any]) -> Any:
    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        is_seen = local.simulation or (original.__name__ in _PROBES and asker_sees_the_device())
        return (simulated if is_seen else original)(*args, **kwargs)

    return call


def _cover(module: ModuleType, modelled: dict[str, Callable[..., Any]], refusal: Refusal) -> None:
    for name, original in list(vars(module).items()):
        ours = getattr(original, "__module__", None) or ""
        is_function = callable(original) and not inspect.isclass(original)
        public = not name.startswith("_") or name in ("_lazy_init", "_sleep")
        if is_function and public and ours.startswith(module.__name__) and name not in _UNTOUCHED:
            simulated = modelled.get(name) or refusal(f"{module.__name__}.{name}")
            setattr(module, name, _in_examples(original, simulated))


def _refuse_sharing() -> None:
    """Left alone, torch would take a simulated device tensor for a CPU one, and move it."""

    def guard(owner: Any, name: str, is_on_device: Callable[[Any], bool]) -> None:
        original = getattr(owner, name)

        def share(shared: Any, *args: Any, **kwargs: Any) -> Any:
            if is_on_device(shared):
                raise active().refuse("CUDA IPC (a device tensor given to another process)")
            return original(shared, *args, **kwargs)

        setattr(owner, name, share)

    guard(reductions, "reduce_tensor", tensors.on_device)
    for name in ("_share_cuda_", "_share_fd_cpu_", "_share_filename_cpu_"):
        guard(torch.UntypedStorage, name, tensors.is_device_storage)


def install(cuda_functions: dict[str, Callable[..., Any]], other_cuda_functions: Refusal) -> None:
    _cover(torch.cuda, cuda_functions, other_cuda_functions)
    _cover(torch.accelerator, _ACCELERATOR, unmodelled)
    within = _in_examples(torch.accelerator.device_index, returning(contextlib.nullcontext()))
    vars(torch.accelerator).update(device_index=within)
    for name in _UNMODELLED_CLASSES:
        cls = getattr(torch.cuda, name)
        cls.__new__ = staticmethod(unmodelled(f"torch.cuda.{name}"))
    _refuse_sharing()
    vars(torch.cuda).update(
        ExternalStream=ExternalStream,
        _exchange_device=returning(0),  # what `with torch.cuda.device(...)` calls
        _maybe_exchange_device=returning(0),
    )
    for module in (torch, torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
