"""One example's device: its streams, its memory, and the checks on every access."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kvconform.core import source
from kvconform.core.errors import Unmodelled
from kvconform.core.source import Site
from kvconform.sim.allocator import CachingAllocator, Pool
from kvconform.sim.io_faults import IoFaults
from kvconform.sim.memory import MEMORY, AddressRanges, PinnedMemory
from kvconform.sim.races import Clock, RaceDetector, Touch, merge
from kvconform.sim.scheduler import Scheduler
from kvconform.sim.streams import Mark, StreamQueue
from kvconform.trace import (
    Access,
    Computed,
    CopyFailed,
    Crashed,
    Executed,
    HookBlocked,
    Inconclusive,
    Operation,
    Race,
    Restarted,
    Role,
    Span,
    Trace,
    Unseen,
    Waited,
    failure,
    harness_error,
)

if TYPE_CHECKING:
    from kvconform.sim.graphs import Capture
    from kvconform.sim.switches import Switches

DEFAULT_STREAM = 0
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # handles that CUDA reserves
# vLLM computes on a stream of its own, which has no implicit order with the default stream
# that a new thread starts on.
COMPUTE_STREAM = 3
STREAM_POOLS = {-n: range(4 + 32 * n, 36 + 32 * n) for n in range(4)}
"""torch's, for each priority."""
NETWORK_STREAMS = range(132, 196)
"""For stand-ins of network cards, which reach device memory in no order with any kernel."""
unpooled_handles = itertools.count(NETWORK_STREAMS.stop)
"""For streams from CUDA's own calls, and for those made outside an example. Either may live on."""
_HOST = -1

Footprint = Callable[[], tuple[Sequence[Span], Sequence[Span]]]
"""The spans that an operation reads and writes. Asked when it runs: indices may come late."""

_REFUSED = "CUDA error: the copy was refused (a fault injected by kvconform)"
_ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


class DeviceError(RuntimeError):
    """What a real driver would report."""


class _Local(threading.local):
    simulation: Simulation | None = None
    is_in_runner = False
    """Whether this thread is in vLLM's model runner, and not in a hook that the runner calls.
    Only the runner's operations on the KV cache are queued: its own buffers are no part of what is
    checked, and so cost no time and use up none of a schedule's choices."""
    temporaries: tuple[Any, ...] = ()
    """The storages that the present call of torch has made. It would have made them on the
    device, if it knew that its operands are there."""


local = _Local()


def active() -> Simulation:
    if local.simulation is None:
        raise Unmodelled("the simulated device can be used only while an example runs")
    return local.simulation


class Simulation:
    def __init__(self, trace: Trace, schedule: Sequence[int]) -> None:
        self.trace = trace
        self.scheduler = Scheduler(schedule, COMPUTE_STREAM, self._join)
        self.device_memory = AddressRanges()
        self.pinned_memory = PinnedMemory(lambda: self.scheduler.current.rank)
        trace.listen(Restarted, lambda event: self.pinned_memory.note_a_restart())
        self.kv_cache = AddressRanges()
        self.name_runners_operation: Callable[[str, Site], str] = lambda label, site: label
        self.kept: list[Any] = []
        """Whatever owns traced memory. An address that was recycled would show a false race."""
        self.allocator = CachingAllocator()
        self.blocking_streams: set[int] = set()
        """Those that CUDA orders with the default stream. torch makes none."""
        self.events: dict[int, Any] = {}
        """By the raw handles that the subject has."""
        self.switches: Switches | None = None
        self.io = IoFaults(trace, self.scheduler)
        self.capture: Capture | None = None
        self.load_fault_armed = False
        self.loads_come_over_a_network = False
        """A fault then spares the device's own copies, whose failure would be fatal."""
        self.detector = RaceDetector()
        # All host threads share one clock. Under the GIL any list or flag can carry "this copy
        # is done" between them, unseen; a clock for each would report such code as racy.
        self._host: Clock = {_HOST: 0}
        self._streams: dict[int, StreamQueue] = {}
        self._streams_created: Counter[int] = Counter()

    def _join(self) -> None:
        local.simulation = self

    def point(self) -> None:
        if not local.is_in_runner:
            self.scheduler.point()

    def refuse(self, call: str) -> Unmodelled:
        # Noted as well as raised, because the subject may catch the error.
        site = source.caller()
        reason = f"kvconform does not model {call}" + (f" (at {site})" if site else "")
        if "IPC" in call.upper() or call.startswith("Event."):
            reason += "; a connector that shares device memory or events needs --device cuda"
        self.give_up(reason)
        return Unmodelled(reason)

    def give_up(self, reason: str) -> None:
        self.trace.emit(Inconclusive(reason))

    def cannot_see(self, what: str) -> None:
        if site := source.caller():
            self.trace.emit(Unseen(f"{what} (at {site})"))

    def pool(self, is_pinned: bool = False) -> Pool:
        task = self.scheduler.current
        return Pool(task.rank, None if is_pinned else task.stream_handle)

    def crashed(self, error: BaseException, site: Site | None) -> None:
        """Report an error that has no caller to propagate to."""
        if site:
            self.trace.emit(failure(error, site))
        else:
            self.trace.emit(harness_error("".join(traceback.format_exception(error))))

    def new_stream_handle(self, priority: int) -> int:
        priority = max(min(STREAM_POOLS), min(priority, 0))
        self._streams_created[priority] += 1
        pool = STREAM_POOLS[priority]
        return pool[(self._streams_created[priority] - 1) % len(pool)]

    def stream(self, handle: int | None = None) -> StreamQueue:
        if handle is None:
            handle = self.scheduler.current.stream_handle
        if handle == _LEGACY_STREAM:
            handle = DEFAULT_STREAM
        if handle not in self._streams:
            if handle == _PER_THREAD_STREAM:
                raise self.refuse("cudaStreamPerThread")
            names = {DEFAULT_STREAM: "the default stream", COMPUTE_STREAM: "the compute stream"}
            name = names.get(handle, f"stream {len(self._streams.keys() - names.keys()) + 2}")
            self._streams[handle] = StreamQueue(name, handle)
            self.scheduler.streams.append(self._streams[handle])
        return self._streams[handle]

    def record(self, handle: int | None) -> Mark:
        return self._ordered(handle).mark(self._host, self.trace.tick())

    def _ordered(self, handle: int | None) -> StreamQueue:
        """The stream, after the waits that CUDA adds by itself."""
        stream = self.stream(handle)
        if self.blocking_streams and stream.actor in (DEFAULT_STREAM, *self.blocking_streams):
            for other in [DEFAULT_STREAM] if stream.actor else self.blocking_streams:
                stream.wait(self.stream(other).mark(self._host, self.trace.now))
        return stream

    def owns(self, mark: Mark) -> bool:
        return self._streams.get(mark.stream.actor) is mark.stream

    def wait(self, handle: int | None, mark: Mark, event_id: int | None = None) -> None:
        self._note_wait(mark, event_id, self.stream(handle).name)
        self.stream(handle).wait(mark)

    def gate(self, call: str, handle: int | None, is_open: Callable[[], bool]) -> None:
        """Stop a stream until `is_open()`. The order that this makes is in no clock, so it
        serves only to rehearse the hardware devices, and a subject's own use is refused."""
        if not sys._getframe(2).f_globals["__name__"].startswith("kvconform_adapters."):
            raise self.refuse(call)
        self.stream(handle).gate(is_open)

    def query(self, mark: Mark) -> bool:
        self.point()
        if not mark.reached():
            self.scheduler.polled_in_vain()
            return False
        merge(self._host, mark.clock)
        return True

    def synchronize(self, mark: Mark, event_id: int | None = None) -> None:
        if self.capture:
            raise DeviceError("CUDA error: operation not permitted when stream is capturing")
        self._note_wait(mark, event_id, None)
        if not mark.reached():
            self.scheduler.block(mark.reached, stream=mark.stream)
        merge(self._host, mark.clock)

    def synchronize_device(self) -> None:
        for mark in [self.record(handle) for handle in self._streams]:
            self.synchronize(mark)

    def _note_wait(self, mark: Mark, event_id: int | None, stream: str | None) -> None:
        task, site, awaited = self.scheduler.current, source.caller(), mark.stream.name
        self.trace.emit(
            Waited(event_id, mark.recorded_at, task.name, stream, site, awaited, task.rank)
        )

    def launch(
        self,
        label: str,
        run: Callable[[], object],
        footprint: Footprint,
        *,
        site: Site | None,
        direction: Role | None = None,
        handle: int | None = None,
        reads_early: bool = False,
        is_pinned: bool | None = None,
    ) -> Operation:
        """Queue an operation. With `reads_early` its reads may overtake the stream's waits."""
        runner_site = None
        if local.is_in_runner and site:  # to the rules, a site means that it is the connector's
            self.scheduler.point()
            label, runner_site, site, direction = (
                self.name_runners_operation(label, site),
                site,
                None,
                None,
            )
        if self.capture and self.capture.takes(stream := self.stream(handle)):
            again = functools.partial(self.launch, label, run, footprint, site=site)
            self.capture.add_launch(stream, functools.partial(again, direction=direction))
            return Operation(label, site, stream.name, self.scheduler.current.name, self.trace.now)
        if direction in ("load", "store"):
            self._inject_faults(direction, handle, footprint)
        stream = self._ordered(handle)
        clock = stream.next_clock(self._host)
        read_clock = self._host.copy() if reads_early else clock
        operation = Operation(
            label,
            site,
            stream.name,
            self.scheduler.current.name,
            self.trace.tick(),
            stream.last_wait.recorded_at if stream.last_wait else None,
            source.callers() if self.trace.wants_callers else (),
            self.scheduler.current.rank,
            runner_site,
            is_pinned,
        )

        def execute() -> None:
            try:
                self._execute(operation, stream.actor, clock, read_clock, run, footprint)
            except Exception as error:  # whichever thread is stepping the stream is not at fault
                self.crashed(error, site or runner_site)

        roles: tuple[Role, ...] = ("compute",) if stream.actor == COMPUTE_STREAM else ()
        roles += ("rank",) if direction and self.scheduler.current.rank else ()
        operation.roles = (*roles, direction) if direction else roles
        stream.push(execute, operation.roles)
        return operation

    def _inject_faults(
        self,
        direction: Literal["load", "store"],
        handle: int | None,
        footprint: Footprint,
    ) -> None:
        """Between two engines only the network's copies fail, since the device's would be fatal."""
        is_the_devices, io = handle not in NETWORK_STREAMS, self.io
        if is_the_devices and self.loads_come_over_a_network:
            return
        if direction == "load" and (
            self.load_fault_armed or (io.has_unreadable_memory and io.is_unreadable(footprint()[0]))
        ):
            self.load_fault_armed = False
            io.note_failed_load(footprint()[0])
            self.trace.emit(CopyFailed(footprint()[1]))
            raise DeviceError(_REFUSED)
        if is_the_devices and io.fails(direction):
            raise DeviceError(_REFUSED)

    def note_blocking(self, on: str) -> None:
        """The current thread is about to wait for something other than the device."""
        hook = self.trace.scheduler_hook
        if hook and self.scheduler.current is self.scheduler.engine and (site := source.caller()):
            self.trace.emit(HookBlocked(hook, on, site))

    def run_on_host(self, label: str, run: Callable[[], Any], footprint: Footprint) -> Any:
        self._host[_HOST] += 1
        task = self.scheduler.current
        operation = Operation(
            label, source.caller(), None, task.name, self.trace.tick(), rank=task.rank
        )
        operation.callers = source.callers() if self.trace.wants_callers else ()
        return self._execute(operation, _HOST, self._host, self._host, run, footprint)

    def _execute(
        self,
        operation: Operation,
        actor: int,
        clock: Clock,
        read_clock: Clock,
        run: Callable[[], Any],
        footprint: Footprint,
    ) -> Any:
        reads, writes = footprint()
        before = [MEMORY[start:end].tobytes() for start, end in writes] if writes else ()
        result = run()
        if reads:
            reader = Touch(operation, actor, clock[actor], False, False)
            if rivals := self.detector.read(reader, read_clock, reads):
                self._report(reader, rivals)
        if writes and self.io.has_unreadable_memory:
            self.io.note_written(writes)
        changed = []
        for (start, end), old in zip(writes, before, strict=True) if writes else ():
            changed.append(MEMORY[start:end].tobytes() != old)
            writer = Touch(operation, actor, clock[actor], True, changed[-1])
            if rivals := self.detector.write(writer, clock, start, end):
                self._report(writer, rivals)
        if operation.site:
            self.trace.emit(Executed(operation, reads, writes, changed))
        elif self.trace.is_heard(Computed):
            self.trace.emit(Computed(operation, reads, writes))
        return result

    def _report(self, touch: Touch, rivals: list[tuple[Touch, int]]) -> None:
        for rival, address in rivals:
            first, second = sorted((rival, touch), key=lambda t: t.operation.launched_at)
            self.trace.emit(
                Race(
                    Access(first.operation, first.writes),
                    Access(second.operation, second.writes),
                    address,
                    self.device_memory.covers(address),
                    self.allocator.explain(address),
                )
            )

    def flip_a_bit(self, address: int, handle: int) -> None:
        """As a part of the stream's last operation, so it needs no order of its own."""

        def run() -> None:
            MEMORY[address] ^= 1

        self.stream(handle).push(run, ())

    def copy(
        self,
        sources: Sequence[int],
        targets: Sequence[int],
        sizes: Sequence[int],
        handle: int | None = None,
        reads_early: bool = False,
        direction: Role | None = None,
        is_async_memcpy: bool = False,
    ) -> None:
        """Queue a batch of copies between raw addresses, for the driver or for a network card. The
        caller that gives a `direction` has checked the addresses, which may all be the host's."""
        copies = [copy for copy in zip(sources, targets, sizes, strict=True) if copy[2]]
        if not copies:
            return
        on_device = self.device_memory.covers
        # A wild pointer would corrupt this process instead of failing as it does on a device.
        touch_the_device = (on_device(src, n) or on_device(dst, n) for src, dst, n in copies)
        if not (direction or all(touch_the_device)):
            raise DeviceError(_ILLEGAL_ACCESS)
        site = source.caller()
        far_ends = [(dst if on_device(src) else src, size) for src, dst, size in copies]
        if site and self.pinned_memory.is_overrun(far_ends, site):
            # Also if the subject catches it, since a device may as well carry the copy out.
            error = DeviceError(f"{_ILLEGAL_ACCESS}, past the end of pinned memory")
            self.trace.emit(Crashed(error, site))
            raise error
        is_pinned = None
        if on_device(copies[0][0]) != on_device(copies[0][1]):
            direction = "store" if on_device(copies[0][0]) else "load"
            if is_async_memcpy:
                is_pinned = all(self.pinned_memory.covers(address) for address, _ in far_ends)

        def run() -> None:
            for src, dst, size in copies:
                MEMORY[dst : dst + size] = MEMORY[src : src + size]

        spans = (
            [(src, src + size) for src, _, size in copies],
            [(dst, dst + size) for _, dst, size in copies],
        )
        self.launch(
            f"a {direction or 'device'} copy",
            run,
            lambda: spans,
            site=site,
            direction=direction,
            handle=handle,
            reads_early=reads_early,
            is_pinned=is_pinned,
        )
