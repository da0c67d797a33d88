"""One example on a real device. Implements `DeviceSession` with torch's own streams and events."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvconform import trace
from kvconform.core import source
from kvconform.core.errors import Unmodelled
from kvconform.protocols import Mismatch, Run
from kvconform.trace import Role, Span
from kvconform_adapters.devices import memory
from kvconform_adapters.devices.gates import Gate, Gates, Opener, closed
from kvconform_adapters.devices.holds import Holds, open_all
from kvconform_adapters.devices.threads import SubjectThreads

# A thread that has just been woken takes a moment to show as running.
_QUIET_SECONDS = 0.001
_MAX_PAUSE_SECONDS = 0.02
_STALL_SECONDS = 0.5
# The engine's thread is waiting for what it polls in vain this often within one call.
_MAX_VAIN_POLLS = 20


class InjectedFault(RuntimeError):
    """The load fails because the case said so."""


class Rig(NamedTuple):
    """What all the examples on one device share."""

    device: torch.device
    compute_stream: Any
    arena: memory.PinnedArena
    close_gate: Callable[[Any], Opener]
    why_gates_leak: str


@dataclass(eq=False)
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
    """The subject's threads really run at once. `_lock` keeps the trace, the gates and the arena
    in step with what is put on the streams, and is never held while a call waits for them."""

    current: HardwareSession | None = None
    used_real_time = True

    def __init__(self, rig: Rig, events: trace.Trace) -> None:
        self.torch_device = rig.device
        self.module = torch.get_device_module(rig.device)
        self.trace = events
        self.threads = SubjectThreads()
        self.memory = memory.DeviceMemory(rig.device, rig.arena)
        self._rig = rig
        self._lock = threading.RLock()
        events.guard_with(self._lock)
        self._gates = Gates(rig.device.type, self._close_gate)
        self._holds = Holds(self._gates, self.threads, lambda: self.module.set_device(rig.device))
        self._engine_thread = threading.current_thread()
        self._compute = self._gates.handle(rig.compute_stream)
        self._stream_names = {self._compute: "the compute stream"}
        # Not weak: torch 2.10 to 2.12 leave a dead event's weak references dangling.
        self._records: dict[Any, _Record] = {}
        self._event_ids = itertools.count()
        self._pending: list[_Pending] = []
        self._snapshots: Sequence[memory.Snapshot] = ()
        self._calls = 0
        self._vain_polls: Counter[Any] = Counter()
        self._load_fault_armed = False
        self._own_call = threading.local()
        HardwareSession.current = self

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._holds.begin_call()
        try:
            with self.module.stream(self._rig.compute_stream):
                yield
        finally:
            self._holds.end_call()

    def refuse(self, call: str) -> Exception:
        return self.give_up(f"kvconform does not model {call}")

    def give_up(self, reason: str) -> Exception:
        self.trace.emit(trace.Inconclusive(reason))
        return Unmodelled(reason)

    def _close_gate(self, stream: Any) -> Opener:
        try:
            return self._rig.close_gate(stream)
        except OSError as error:
            raise self.give_up(f"this device cannot hold a stream: {error}") from None

    @property
    def is_tracing(self) -> bool:
        return not getattr(self._own_call, "active", False)

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        outer, self._own_call.active = not self.is_tracing, True
        try:
            yield
        finally:
            self._own_call.active = outer

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        with self.untraced(), self._lock:
            yield

    # What the hooks in torch report.

    @property
    def _on_engine_thread(self) -> bool:
        return threading.current_thread() is self._engine_thread

    def _enter(self) -> str:
        """The start of a device call: a held thread stops here. Returns the thread's name."""
        if self._on_engine_thread:
            return trace.ENGINE_THREAD
        self.threads.note_awaited([])
        self._holds.before_background_call()
        self._calls += 1
        return threading.current_thread().name

    def _name(self, stream: Any) -> str:
        names = self._stream_names
        return names.setdefault(self._gates.handle(stream), f"stream {len(names) + 1}")

    def _host_waits_for(self, gates: list[Gate]) -> None:
        if not self._on_engine_thread:
            self.threads.note_awaited(gates)
        elif closed(gates):
            self._let_unheld_work_finish()  # or it would only be in a race with the held work
            open_all(gates)

    @contextlib.contextmanager
    def recording(self, event: Any, stream: Any) -> Iterator[None]:
        self._enter()
        with self._bookkeeping():
            known = self._records.get(event)
            event_id = known.event_id if known else next(self._event_ids)
            self._holds.before_launch(stream, 1)
            name, gates = self._name(stream), self._gates.note_record(stream)
            self._records[event] = _Record(event_id, self.trace.tick(), gates, name)
            self.trace.emit(trace.Recorded(event_id, source.caller(), name))
            yield

    def _note_wait(self, event: Any, thread: str, waiter: str | None) -> list[Gate]:
        if not (record := self._records.get(event)):
            return []
        site = source.caller()
        self.trace.emit(
            trace.Waited(record.event_id, record.recorded_at, thread, waiter, site, record.stream)
        )
        return record.gates

    @contextlib.contextmanager
    def stream_waiting(self, event: Any, stream: Any) -> Iterator[None]:
        thread = self._enter()
        with self._bookkeeping():
            self._gates.note_wait(stream, self._note_wait(event, thread, self._name(stream)))
            self._holds.before_launch(stream, 1)
            yield

    def before_host_wait(self, event: Any) -> None:
        thread = self._enter()
        with self._bookkeeping():
            gates = self._note_wait(event, thread, None)
        self._host_waits_for(gates)

    def before_drain(self, stream: Any | None) -> None:
        """The host is about to wait for a stream, or for the whole device."""
        thread, site = self._enter(), source.caller()
        with self._bookkeeping():
            awaited = "the device" if stream is None else self._name(stream)
            self.trace.emit(trace.Waited(None, self.trace.now, thread, None, site, awaited))
            gates = self._gates.all_closed() if stream is None else self._gates.before(stream)
        self._host_waits_for(gates)

    def polled_in_vain(self, polled: Any) -> None:
        """`polled` is an event or a stream."""
        with self._bookkeeping():
            record = self._records.get(polled)
            gates = record.gates if record else []
            if isinstance(polled, self.module.Stream):
                gates = self._gates.before(polled)
            self._vain_polls[polled] += self._on_engine_thread
        if self._vain_polls[polled] > _MAX_VAIN_POLLS or not self._on_engine_thread:
            self._host_waits_for(gates)

    def waiting_for_threads(self) -> contextlib.AbstractContextManager[None]:
        if self._on_engine_thread:
            return self._holds.engine_waiting_for_threads()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def copying(
        self,
        direction: Role | None,
        reads: Sequence[Span],
        writes: Sequence[Span],
        stream: Any = None,
        blocks: bool = False,
    ) -> Iterator[None]:
        """Around the launch of one of the subject's copies, which `blocks` until it has run."""
        thread, stream = self._enter(), stream or self.module.current_stream()
        sources, targets = self.memory.covering(reads), self.memory.covering(writes)
        with self._bookkeeping():
            if direction == "load" and self._load_fault_armed:
                self._load_fault_armed = False
                self.trace.emit(trace.CopyFailed(writes))
                raise InjectedFault("the copy was refused (a fault injected by kvconform)")
            label, name = f"a {direction or 'device'} copy", self._name(stream)
            operation = trace.Operation(label, source.caller(), name, thread, self.trace.tick())
            launches = max(1, len(reads)) + len(sources) + 2 * len(targets)
            self._before_launch(stream, launches, direction)
            before = self._snapshot(stream, targets)
        if blocks:
            self.before_drain(stream)
        with self.untraced():  # a torch mode would pass the same call through the hook again
            yield

        def report() -> None:
            self._snapshots = found
            contents = [(memory.read(before, *span), memory.read(after, *span)) for span in writes]
            changed = [old is None or old != new for old, new in contents]
            self.trace.emit(trace.Executed(operation, reads, writes, changed))

        with self._bookkeeping():
            found, after = self._snapshot(stream, sources), self._snapshot(stream, targets)
            self._when_done(stream, report)
            done = self._pending[-1].done
        if blocks:  # the caller takes both ends to be free again, so our own reads must be over too
            with self.untraced():
                done.synchronize()

    def _before_launch(self, stream: Any, launches: int, direction: Role | None = None) -> None:
        is_compute = self._gates.handle(stream) == self._compute
        # One more launch for the event that says when it is done.
        self._holds.before_launch(
            stream, launches + 1, direction, "compute" if is_compute else None
        )

    def _snapshot(self, stream: Any, ranges: Sequence[Span]) -> list[memory.Snapshot]:
        with self.module.stream(stream):
            return self.memory.snapshots(ranges)

    def _when_done(self, stream: Any, on_done: Callable[[], None]) -> None:
        self._pending.append(_Pending(stream.record_event(), self._gates.before(stream), on_done))

    # vLLM's model runner.

    @property
    def is_in_runner(self) -> bool:
        return getattr(self._own_call, "is_in_runner", False)

    @contextlib.contextmanager
    def in_runner(self, is_in_runner: bool) -> Iterator[None]:
        outer, self._own_call.is_in_runner = self.is_in_runner, is_in_runner
        try:
            yield
        finally:
            self._own_call.is_in_runner = outer

    def before_a_launch_by_the_runner(self) -> None:
        with self._bookkeeping():
            self._before_launch(self.module.current_stream(), 0)

    # The model's kernels.

    def expose(self, tensor: torch.Tensor) -> None:
        self.memory.expose(tensor)

    @contextlib.contextmanager
    def _kernel(self, launches: int, on_done: Callable[[], None] = lambda: None) -> Iterator[None]:
        with self._bookkeeping():
            stream = self.module.current_stream()
            self._before_launch(stream, launches)
            yield
            self._when_done(stream, on_done)

    def write(self, label: str, runs: Sequence[Run]) -> None:
        with self._kernel(len(runs)):
            for address, data in runs:
                self.memory.write(address, data)

    def move(self, label: str, pairs: Sequence[tuple[int, int]], size: int) -> None:
        with self._kernel(len(pairs)):
            for origin, target in pairs:
                self.memory.move(origin, target, size)

    def compare(self, label: str, runs: Sequence[Run], report: Callable[[Mismatch], None]) -> None:
        def check() -> None:
            for index, (address, expected) in enumerate(runs):
                found = memory.read(snapshots, address, address + len(expected))
                assert found is not None, "the tensor was never exposed"
                if found != expected:
                    return report(Mismatch(index, found, None))
            return None

        ranges = self.memory.covering([(address, address + len(data)) for address, data in runs])
        with self._kernel(len(ranges), check):
            snapshots = self.memory.snapshots(ranges)

    def peek(self, address: int, size: int) -> bytes:
        """Zeros if the operation read only a part of this range."""
        return memory.read(self._snapshots, address, address + size) or bytes(size)

    # Order.

    def hold(self, role: Role) -> None:
        with self._bookkeeping():
            self._holds.hold(role)

    def release(self, role: Role) -> bool:
        with self._bookkeeping():
            was_met = self._holds.release(role)
            if reason := self._holds.lifted.pop(role, None):
                self.trace.emit(trace.HoldLifted(role, reason))
        return was_met

    def fail_next_load(self, armed: bool) -> bool:
        with self._bookkeeping():
            was_armed, self._load_fault_armed = self._load_fault_armed, armed
        return was_armed

    def observe(self) -> None:
        with self._bookkeeping():
            # Newest first, so that whatever came before a completed operation is seen as well.
            completed = [pending for pending in self._pending[::-1] if pending.done.query()]
            for pending in completed[::-1]:
                # Asked after the query, so that a gate opened meanwhile is not taken for a leak.
                if gates := closed(pending.gates):
                    problem = f"cannot hold {gates[0].role}: work passed its gate"
                    raise self.give_up(f"this device {problem}{self._rig.why_gates_leak}")
                self._pending.remove(pending)
                pending.on_done()

    def settle(self, seconds: float) -> None:
        self._holds.end_call()
        self._vain_polls.clear()
        self._let_unheld_work_finish(min(seconds, _MAX_PAUSE_SECONDS))
        self._holds.begin_call()

    def _let_unheld_work_finish(self, pause: float = 0) -> None:
        deadline = time.monotonic() + _STALL_SECONDS
        while True:
            calls = self._calls
            time.sleep(max(pause, _QUIET_SECONDS if self.live_threads() else 0))
            pause, is_late, is_busy = 0, time.monotonic() > deadline, self.threads.busy()
            self.observe()
            unheld = [pending for pending in list(self._pending) if not closed(pending.gates)]
            if not unheld and not is_busy and (calls == self._calls or is_late):
                break
            if is_late:
                self.threads.stop_waiting_for_the_busy()
                # Streams share a few hardware queues, so one gate can stall another stream.
                gates = self._gates.all_closed() if unheld else []
                self._holds.lift(gates, "work that was not held stalled behind it")

    def live_threads(self) -> list[trace.LiveThread]:
        return self.threads.live()

    def expect_unsimulated_threads(self) -> None:
        """All time is real here."""

    def close(self) -> None:
        HardwareSession.current = None
        with self._lock:
            self._holds.close()
        self.module.synchronize()
        self._rig.arena.reset()
