"""One small program for each thing that the simulator assumes of a device. Each runs in the child
process, on whichever device it has, and says whether the assumption held."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch

from kvconform.interpreter import Interpreter
from kvconform.protocols import DeviceSession
from kvconform.trace import LostTrack, Trace

_PAUSE_SECONDS = 0.02


class Workbench:
    """A device byte, a pinned byte and a side stream."""

    def __init__(self, session: DeviceSession) -> None:
        self.session = session
        self.module = torch.get_device_module(session.torch_device)
        self.on_device = self.device_byte()
        self.on_host = torch.zeros(1, dtype=torch.uint8, pin_memory=True)
        self.side = self.module.Stream()

    def device_byte(self) -> torch.Tensor:
        tensor = torch.zeros(1, dtype=torch.uint8, device=self.session.torch_device)
        self.session.expose(tensor)
        self.module.synchronize()
        return tensor

    def compute(self, value: int) -> None:
        self.session.write("compute", [(self.on_device.data_ptr(), bytes([value]))])

    def store(self) -> Any:
        """Copy to the host on the side stream, and return an event after that."""
        with self.module.stream(self.side):
            self.on_host.copy_(self.on_device, non_blocking=True)
        return self.side.record_event()

    def pause(self) -> None:
        self.session.settle(_PAUSE_SECONDS)

    @property
    def stored(self) -> int:
        return ctypes.string_at(self.on_host.data_ptr(), 1)[0]


@contextlib.contextmanager
def workbench(interpreter: Interpreter, schedule: tuple[int, ...] = ()) -> Iterator[Workbench]:
    trace, lost = Trace(), list[LostTrack]()
    trace.listen(LostTrack, lost.append)
    session = interpreter.device.session(trace, schedule)
    with contextlib.closing(session), session.running():
        yield Workbench(session)
    if lost:
        raise RuntimeError(lost[0].reason)


def streams_are_unordered(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    stored = bench.store()
    bench.pause()
    return stored.query() and bench.stored == 0


def a_stream_runs_in_order(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.on_host.copy_(bench.on_device, non_blocking=True)
    bench.compute(2)
    bench.module.synchronize()
    return bench.stored == 1


def a_wait_holds_back_later_work(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.side.wait_stream(bench.module.current_stream())
    stored = bench.store()
    bench.pause()
    was_held = not stored.query()
    stored.synchronize()
    return was_held and bench.stored == 1


def a_record_after_a_wait_does_not_move_it(bench: Workbench) -> bool:
    event = bench.module.current_stream().record_event()
    bench.side.wait_event(event)
    bench.session.hold("compute")
    bench.compute(1)
    event.record()
    stored = bench.store()
    bench.pause()
    return bool(stored.query())


def a_record_before_a_wait_replaces_the_last(bench: Workbench) -> bool:
    event = bench.module.current_stream().record_event()
    bench.session.hold("compute")
    bench.compute(1)
    event.record()
    bench.side.wait_event(event)
    stored = bench.store()
    bench.pause()
    return not stored.query()


def an_unrecorded_event_is_complete(bench: Workbench) -> bool:
    event = bench.module.Event()
    event.synchronize()
    bench.side.wait_event(event)
    stored = bench.store()
    bench.pause()
    return bool(event.query() and stored.query())


def a_true_query_orders_what_follows(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    computed = bench.module.current_stream().record_event()
    was_pending = not computed.query()
    bench.session.release("compute")
    while not computed.query():
        pass
    bench.store().synchronize()
    return was_pending and bench.stored == 1


def a_new_thread_starts_on_the_default_stream(bench: Workbench) -> bool:
    seen = []
    thread = threading.Thread(target=lambda: seen.append(bench.module.current_stream()))
    with bench.module.stream(bench.side):
        thread.start()
        thread.join()
    return seen == [bench.module.default_stream()]


def the_default_stream_does_not_wait_for_others(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.side = bench.module.default_stream()
    stored = bench.store()
    bench.pause()
    return stored.query() and bench.stored == 0


def the_stream_pool_has_32(bench: Workbench) -> bool:
    streams = [bench.module.Stream() for _ in range(33)]
    return len(set(streams)) == 32 and streams[0] == streams[32]


def _loaded_after_overwriting(bench: Workbench, source: torch.Tensor) -> int:
    bench.session.hold("load")
    bench.on_device.copy_(source, non_blocking=True)
    ctypes.memset(source.data_ptr(), 2, 1)
    bench.session.release("load")
    return int(bench.on_device.item())


def a_pinned_source_is_read_when_the_copy_runs(bench: Workbench) -> bool:
    return _loaded_after_overwriting(bench, bench.on_host.fill_(1)) == 2


def a_pageable_source_is_read_before_the_call_returns(bench: Workbench) -> bool:
    return _loaded_after_overwriting(bench, torch.ones(1, dtype=torch.uint8)) == 1


def a_blocking_copy_waits_for_its_own_stream_only(bench: Workbench) -> bool:
    bench.session.hold("store")
    stored = bench.store()
    torch.empty(1, dtype=torch.uint8).copy_(bench.on_device)
    return not stored.query()


def run(interpreter: Interpreter, name: str) -> bool:
    """`tests/test_device_semantics.py` lists the names."""
    with workbench(interpreter) as bench:
        return bool(globals()[name](bench))
