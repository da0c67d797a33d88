"""One example on a real device. Implements `DeviceSession` with torch's own streams and events."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvconform import source, trace
from kvconform.errors import Unmodelled
from kvconform.protocols import Mismatch, Run
from kvconform.trace import Role, Span
from kvconform_adapters.devices.gates import Gate, Gates, Opener, closed
from kvconform_adapters.devices.holds import Holds
from kvconform_adapters.devices.memory import DeviceMemory, Snapshot

# torch hands out streams from a pool per priority. In a pool of our own, a subject's 33rd stream
# cannot turn out to be the compute stream.
_OWN_PRIORITY = -1
# A real thread cannot be asked whether it is idle. One that makes no device call for this long is
# taken to be.
_QUIET_SECONDS = 0.003
_MAX_PAUSE_SECONDS = 0.02
_STUCK_SECONDS = 5.0


@dataclass
class _Pending:
    """Something launched, whose result is looked at once it has completed."""

    done: Any
    gates: list[Gate]
    on_done: Callable[[], None]


@dataclass
class _Record:
    event_id: int
    recorded_at: int
    gates: list[Gate]
    stream: str


class HardwareSession:
    current: HardwareSession | None = None
    used_real_time = True

    def __init__(
        self,
        device: torch.device,
        events: trace.Trace,
        close_gate: Callable[[HardwareSession, Any], Opener],
    ) -> None:
        self.torch_device = device
        self.module = torch.get_device_module(device)
        self.trace = events
        self.threads: list[threading.Thread] = []
        self.memory = DeviceMemory(device)
        self.idle_stream = self.module.Stream(priority=_OWN_PRIORITY)
        self._compute = self.module.Stream(priority=_OWN_PRIORITY)
        self._gates = Gates(device.type, functools.partial(close_gate, self))
        self._holds = Holds(self._gates, lambda: self.module.set_device(device))
        self._engine_thread = threading.current_thread()
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._event_ids = itertools.count()
        self._pending: list[_Pending] = []
        self._snapshots: Sequence[Snapshot] = ()
        self._calls = 0
        self._load_fault_armed = False
        self._own_call = threading.local()
        HardwareSession.current = self

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._holds.begin_call()
        try:
            with self.module.stream(self._compute):
                yield
        finally:
            self._holds.end_call()

    def refuse(self, call: str) -> Exception:
        return self.give_up(f"kvconform does not model {call}")

    def give_up(self, reason: str) -> Exception:
        self.trace.emit(trace.LostTrack(reason))
        return Unmodelled(reason)

    # What the hooks in torch report.

    def _enter(self) -> str:
        """The start of any device call: a held thread stops here. Returns the thread's name."""
        thread = threading.current_thread()
        if thread is not self._engine_thread:
            self._holds.before_background_call()
        self._calls += 1
        return trace.ENGINE_THREAD if thread is self._engine_thread else thread.name

    @property
    def is_tracing(self) -> bool:
        return not getattr(self._own_call, "active", False)

    def recording(self, event: Any, stream: Any) -> None:
        self._enter()
        known = self._records.get(event)
        event_id = known.event_id if known else next(self._event_ids)
        name, gates = self._name(stream), self._gates.note_record(stream)
        self._records[event] = _Record(event_id, self.trace.tick(), gates, name)
        self.trace.emit(trace.Recorded(event_id, source.caller(), name))

    def _name(self, stream: Any) -> str:
        return "the compute stream" if stream == self._compute else f"stream {stream.stream_id}"

    def waiting(self, event: Any, stream: Any | None) -> None:
        """`stream` is about to wait for `event`, or the host is if there is none."""
        thread = self._enter()
        if record := self._records.get(event):
            waiter, site = None if stream is None else self._name(stream), source.caller()
            self.trace.emit(
                trace.Waited(
                    record.event_id, record.recorded_at, thread, waiter, site, record.stream
                )
            )
            if stream is not None:
                self._gates.note_wait(stream, record.gates)
            elif thread == trace.ENGINE_THREAD:
                for gate in record.gates:
                    gate.open()

    def draining(self, stream: Any | None) -> None:
        """The host is about to wait for a stream, or for the whole device."""
        thread = self._enter()
        awaited = "the device" if stream is None else self._name(stream)
        self.trace.emit(trace.Waited(None, self.trace.now, thread, None, source.caller(), awaited))
        if thread == trace.ENGINE_THREAD and stream is None:
            self._gates.open()
        elif thread == trace.ENGINE_THREAD:
            for gate in self._gates.before(stream):
                gate.open()

    @contextlib.contextmanager
    def copying(
        self,
        direction: Role | None,
        reads: Sequence[Span],
        writes: Sequence[Span],
        stream: Any = None,
    ) -> Iterator[None]:
        """Around the launch of one of the subject's copies."""
        thread, stream = self._enter(), stream or self.module.current_stream()
        if direction == "load" and self._load_fault_armed:
            self._load_fault_armed = False
            self.trace.emit(trace.CopyFailed(writes))
            raise RuntimeError("the copy was refused (a fault injected by kvconform)")
        label, name = f"a {direction or 'device'} copy", self._name(stream)
        operation = trace.Operation(label, source.caller(), name, thread, self.trace.tick())
        self._holds.before_launch(stream, direction, "compute" if stream == self._compute else None)
        before = self._snapshot(stream, writes)
        with self._untraced():  # a torch mode would pass the same call through the hook again
            yield
        found, after = self._snapshot(stream, reads), self._snapshot(stream, writes)

        def report() -> None:
            self._snapshots = [snapshot for snapshot in found if snapshot]
            pairs = zip(before, after, strict=True)
            changed = [not (old and new and old.read() == new.read()) for old, new in pairs]
            self.trace.emit(trace.Executed(operation, reads, writes, changed))

        self._when_done(stream, report)

    def _snapshot(self, stream: Any, spans: Sequence[Span]) -> list[Snapshot | None]:
        with self.module.stream(stream):
            return [self.memory.snapshot(start, end - start) for start, end in spans]

    def _when_done(self, stream: Any, on_done: Callable[[], None]) -> None:
        with self._untraced():
            done = stream.record_event()
        self._pending.append(_Pending(done, self._gates.before(stream), on_done))

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        self._own_call.active = True
        try:
            yield
        finally:
            self._own_call.active = False

    # The model's kernels.

    def expose(self, tensor: torch.Tensor) -> None:
        self.memory.expose(tensor)

    def _compute_stream(self) -> Any:
        stream = self.module.current_stream()
        self._holds.before_launch(stream, "compute" if stream == self._compute else None)
        return stream

    def write(self, label: str, runs: Sequence[Run]) -> None:
        stream = self._compute_stream()
        for address, data in runs:
            self.memory.write(address, data)
        self._when_done(stream, lambda: None)

    def move(self, label: str, pairs: Sequence[tuple[int, int]], size: int) -> None:
        stream = self._compute_stream()
        for origin, target in pairs:
            self.memory.move(origin, target, size)
        self._when_done(stream, lambda: None)

    def compare(self, label: str, runs: Sequence[Run], report: Callable[[Mismatch], None]) -> None:
        stream = self._compute_stream()
        snapshots = self._snapshot(stream, [(a, a + len(expected)) for a, expected in runs])

        def check() -> None:
            for index, (snapshot, (_, expected)) in enumerate(zip(snapshots, runs, strict=True)):
                assert snapshot, "the tensor was never exposed"
                if (found := snapshot.read()) != expected:
                    return report(Mismatch(index, found, None))
            return None

        self._when_done(stream, check)

    def peek(self, address: int, size: int) -> bytes:
        for snapshot in self._snapshots:
            if 0 <= (offset := address - snapshot.address) <= snapshot.buffer.numel() - size:
                return snapshot.read()[offset : offset + size]
        return bytes(size)  # the operation read only a part of this range

    # Order.

    def hold(self, role: Role) -> None:
        self._holds.hold(role)

    def release(self, role: Role) -> bool:
        return self._holds.release(role)

    def fail_next_load(self, armed: bool) -> bool:
        was_armed, self._load_fault_armed = self._load_fault_armed, armed
        return was_armed

    def observe(self) -> None:
        for pending in list(self._pending):
            if pending.done.query():
                # Asked after the query, so that a gate opened meanwhile is not taken for a leak.
                if gates := closed(pending.gates):
                    raise self.give_up(
                        f"this device cannot hold {gates[0].role}: work passed its gate"
                    )
                self._pending.remove(pending)
                pending.on_done()

    def settle(self, seconds: float) -> None:
        self._holds.end_call()
        give_up_at = time.monotonic() + _STUCK_SECONDS
        pause = min(seconds, _MAX_PAUSE_SECONDS)
        while True:
            calls = self._calls
            time.sleep(max(pause, _QUIET_SECONDS if self.live_threads() else 0))
            self.observe()
            if calls == self._calls and all(closed(pending.gates) for pending in self._pending):
                break
            if time.monotonic() > give_up_at and self._gates.any_closed:
                # Streams share a few hardware queues, so one gate can stall another stream.
                raise self.give_up(
                    "this device cannot force the order: unheld work stalls behind a gate"
                )
            pause = 0
        self._holds.begin_call()

    def live_threads(self) -> list[trace.LiveThread]:
        return [trace.LiveThread(t.name, t.daemon) for t in self.threads if t.is_alive()]

    def expect_outsiders(self) -> None:
        """All time is real here."""

    def close(self) -> None:
        HardwareSession.current = None
        self._holds.close()
        self.module.synchronize()  # before the pinned memory that the streams use is freed
