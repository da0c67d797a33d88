"""Rules on how copies are queued. Most need to know when each job was handed to a copy queue."""

from typing import ClassVar

from kvconform import trace
from kvconform.rules.checker import COPY_QUEUE, Checker, Requirement, Violation
from kvconform.rules.ledger import Ledger


class DistinctEventPerStore(Checker):
    """The CUDA event that a store waits for is not recorded again while that store is still queued.
    Otherwise the store waits for later compute than its own. The event may be reused after the
    wait."""

    name, consequence = "distinct-event-per-store", "delay"
    requires = COPY_QUEUE

    def setup(self) -> None:
        self._history: list[tuple[int, trace.Recorded | trace.Waited]] = []
        self._submissions: dict[int, tuple[trace.QueueCall, int]] = {}
        """For each block with a store still to run: the call, and when it returned."""

    def on_recorded(self, event: trace.Recorded | trace.Waited) -> None:
        self._history.append((self.ledger.trace.now, event))

    on_waited = on_recorded

    def on_queue_call(self, call: trace.QueueCall) -> None:
        if call.name == "store":
            self._submissions.update(dict.fromkeys(call.blocks, (call, self.ledger.trace.now)))

    def on_stored(self, event: trace.Stored) -> None:
        call, returned_at = self._submissions.pop(event.block, (None, 0))
        self.exercised |= call is not None
        if call is None or event.operation.launched_at < returned_at:
            return
        own_events = {
            earlier.event_id
            for time, earlier in self._history
            if isinstance(earlier, trace.Recorded) and call.began_at < time < returned_at
        }
        again: dict[int | None, trace.Recorded] = {}
        for time, later in self._history:
            if not call.began_at < time < event.operation.launched_at:
                continue
            if later.event_id not in own_events:
                continue
            if isinstance(later, trace.Recorded):
                if time > returned_at:
                    again[later.event_id] = later
            elif record := again.get(later.event_id):
                self.fail(
                    f"store {call.job}'s event was recorded again while the store was queued, "
                    "so it waits for later compute than its own",
                    record.site,
                    f"recorded again at {record.site}, waited for at {later.site}",
                )
            else:
                own_events.discard(later.event_id)  # waited for in time, and free for reuse


class NoOverSynchronisation(Checker):
    """Submitting a copy and polling for completed copies never make the engine's thread wait for
    the GPU."""

    name, consequence = "no-over-synchronisation", "delay"
    requires = COPY_QUEUE
    _last_block: tuple[int, trace.Waited] | None = None

    def on_waited(self, event: trace.Waited) -> None:
        if event.blocks_host and event.thread == trace.ENGINE_THREAD:
            self._last_block = self.ledger.trace.now, event

    def on_queue_call(self, call: trace.QueueCall) -> None:
        if call.name in ("store", "load", "poll"):
            self.exercised = True
            if self._last_block and self._last_block[0] > call.began_at:
                self.fail(f"a {call.name} call waited for the device", self._last_block[1].site)


class AsyncCopiesArePinned(Checker):
    """An asynchronous copy between the KV cache and the CPU tier uses pinned host memory. With
    pageable memory, the driver may stage the copy and block the calling thread."""

    name, consequence = "async-copies-are-pinned", "delay"
    requires = Requirement("asynchronous copies to a CPU tier, on the simulator")

    def on_stored(self, event: trace.Stored | trace.Loaded) -> None:
        subject, copy = self.ledger.subject, event.operation
        if copy.is_pinned is None or "host-tier" not in subject.capabilities:
            return
        if not copy.is_pinned and subject.keeps_state:
            self.exempt("the memory may have been pinned in an earlier example")
            return
        self.exercised = True
        if not copy.is_pinned:
            self.fail(f"{copy.label} of block {event.block} used pageable host memory", copy.site)

    on_loaded = on_stored


class _Drains(Checker):
    draining_call: ClassVar[str]

    def __init__(self, ledger: Ledger, violations: list[Violation]) -> None:
        super().__init__(ledger, violations)
        self._copied_at: dict[int, int] = {}
        self._uncopied: dict[int, trace.QueueCall] = {}
        """For each block that is still to be copied, the call that submitted it."""
        self._overdue: dict[int, trace.QueueCall] = {}
        self._directions_seen: set[str] = set()

    def on_stored(self, event: trace.Stored | trace.Loaded) -> None:
        self._directions_seen.add("store" if isinstance(event, trace.Stored) else "load")
        self._copied_at[event.block] = self.ledger.trace.now
        submission = self._uncopied.pop(event.block, None)
        if submission and (drain := self._overdue.get(event.block)):
            self._fail_on(submission, drain)

    on_loaded = on_stored

    def on_queue_call(self, call: trace.QueueCall) -> None:
        for block in () if call.refused else call.blocks:
            self._overdue.pop(block, None)
            if self._copied_at.get(block, 0) < call.began_at:
                self._uncopied[block] = call
        if call.name == self.draining_call:
            self.exercised |= bool(self._directions_seen)
            for block, submission in self._uncopied.items():
                # Until a copy has been seen, the queue may just make them where no trace reaches.
                if submission.name in self._directions_seen:
                    self._fail_on(submission, call)
                self._overdue[block] = call

    def _fail_on(self, submission: trace.QueueCall, drain: trace.QueueCall) -> None:
        self.fail(f"{drain.name} returned before job {submission.job} had been copied", drain.site)


class FlushDrainsQueue(_Drains):
    """After a flush has returned, no kernel runs on the compute stream until every job that was
    submitted before the flush has been copied, including jobs that were not launched yet. Either
    the host or the compute stream may do the waiting."""

    name, consequence = "flush-drains-queue", "delay"
    requires = COPY_QUEUE
    draining_call = "flush"


class DrainsAtShutdown(_Drains):
    """Shutdown completes the queued copy jobs and ends the copy queue's threads."""

    name, consequence = "drains-at-shutdown", "waste"
    requires = Requirement("an entry in `claims`")
    only_if_claimed = True
    draining_call = "shutdown"

    def on_shut_down(self, event: trace.ShutDown) -> None:
        if event.threads:
            self.fail(f"shutdown left thread {event.threads[0].name} running", None)


class RefusesLateSubmissions(Checker):
    """A copy queue raises an error for a job that is submitted after shutdown, instead of accepting
    a job that will never complete."""

    name, consequence = "refuses-late-submissions", "hang"
    requires = Requirement("an entry in `claims`")
    only_if_claimed = True
    _shut_down = False

    def on_queue_call(self, call: trace.QueueCall) -> None:
        if self._shut_down and call.job:
            self.exercised = True
            if not call.refused:
                self.fail(f"job {call.job} was accepted after shutdown", call.site)
        self._shut_down |= call.name == "shutdown"
