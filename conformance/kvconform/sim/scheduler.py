"""Decides what runs next: one thread or one stream at a time, on a virtual clock.

Simulated threads are real threads that pass a baton. Greenlets would switch faster, but they
share torch's thread-local mode stacks and `threading.get_ident()`, which vLLM reads.
"""

from __future__ import annotations

import _thread
import itertools
import math
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from time import monotonic as real_clock
from time import sleep as real_sleep

from kvconform.core import source
from kvconform.core.errors import Deadlock
from kvconform.sim.streams import StreamQueue
from kvconform.trace import ENGINE_THREAD, Role

# The engine's thread is blocked for good once a single call has kept it this long. Both limits
# are needed: one long sleep takes one wake-up, and a tight polling loop takes little time.
_MAX_BLOCKED_SECONDS = 3600.0
_MAX_WAKE_UPS = 20_000
# A stall's pauses last seconds, through which a thread may poll every millisecond.
_MAX_WAKE_UPS_IN_A_PAUSE = 100
# A thread that polls in vain this many times in a row is spinning, and is made to sleep.
_MAX_VAIN_POLLS = 100
_SPIN_SECONDS = 0.001

# In real time. Between steps, a peer that has said nothing for this long is taken to be done.
_QUIET_SECONDS = 0.004
_LOOK_EVERY_SECONDS = 0.0002
_MAX_PAUSE_SECONDS = 0.01
# What a native thread or another process is given to end a wait that nothing simulated will.
_OUTSIDER_SECONDS = 1.0
_SOCKET_SECONDS = 10.0  # after which the subject's own timeouts fire at once, not the watchdog
_LONG_PAUSE_SECONDS = 0.05

_MAX_PARKED = 128


class Killed(BaseException):
    """Unwinds a background thread when its example ends."""


class Task:
    """A simulated thread."""

    def __init__(self, name: str, stream_handle: int) -> None:
        self.name = name
        self.stream_handle = stream_handle
        self.ident = _thread.get_ident()
        self.finished = False
        self.until: Callable[[], bool] | None = None
        self.deadline = math.inf
        self.awaited_stream: StreamQueue | None = None
        self.vain_polls = 0
        self.is_daemon = True
        self.rank = 0
        self.engine_number = 0
        self.roles: tuple[Role, ...] = ("thread",)
        """The holds that stop it where it is."""
        self.waits_outside = self.has_timed_out = False
        self.waits_for_work = False
        """Blocked on what a later example could still give it: a lock, a queue or a socket."""
        self.is_shared = False
        """It has served more than one example."""
        self.scheduler: Scheduler | None = None
        self.baton = _thread.allocate_lock()
        self.baton.acquire()

    def ready(self, now: float) -> bool:
        return not self.finished and (self.until is None or self.until() or now >= self.deadline)


_parked: list[Task] = []
"""Threads that outlived their example, oldest first. Some belong to a process-wide pool or event
loop, which would hang the next example that used it if they had been stopped."""


class Scheduler:
    """Every choice comes from `schedule`, repeated for ever. Zero means "carry on"."""

    def __init__(
        self, schedule: Sequence[int], engine_stream_handle: int, join: Callable[[], None]
    ) -> None:
        """`join` makes the calling thread part of this scheduler's simulation."""
        self.now = 0.0
        self.expects_unsimulated_threads = False
        """Whether native threads, other processes or earlier examples may do part of the work."""
        self.used_real_time = False
        self._join = join
        self._wait_really_until = 0.0
        self.streams: list[StreamQueue] = []
        self.engine = self.current = Task(ENGINE_THREAD, engine_stream_handle)
        self.background: list[Task] = []
        self.holds: dict[Role, bool] = {}
        """For each role held, whether the hold has stopped anything yet."""
        self._choices = itertools.cycle(schedule or [0])
        self._settling_until: float | None = None
        self._deadlock: Deadlock | None = None
        self._closing = False
        self._in_operation = False
        self._reset_patience()

    def _reset_patience(self) -> None:
        self._give_up_at = self.now + _MAX_BLOCKED_SECONDS
        self._wake_ups = 0
        self.engine.vain_polls = 0
        self._call_began = self.now

    def point(self) -> None:
        """A moment at which something else may run first."""
        # Amid a stream's operation the garbage collector may run a finaliser that takes a lock,
        # as a thread pool's does. The stream's next operation must not overtake that one.
        if self._closing or self._in_operation:
            return
        choice = next(self._choices)
        if choice or (self.current is not self.engine and "thread" in self.holds):
            self._hand_over(self._pick(choice))

    def stop_if_held(self, role: Role) -> None:
        task = self.current
        if task is not self.engine and not (self._closing or self._in_operation):
            task.roles += (role,)
            try:
                self._hand_over(self._pick(0))
            finally:
                task.roles = task.roles[:-1]

    @property
    def can_switch(self) -> bool:
        """Whether another thread could run in the current one's place."""
        if self._closing or self._in_operation:
            return False
        waiting = (task.ready(self.now) for task in self.background)
        return self.current is not self.engine or ("thread" not in self.holds and any(waiting))

    def block(
        self,
        until: Callable[[], bool],
        timeout: float | None = None,
        stream: StreamQueue | None = None,
    ) -> bool:
        """Run others until `until()` holds or the timeout passes. Returns `until()`."""
        if self._closing:
            raise Killed
        task = self.current
        task.until, task.awaited_stream = until, stream
        task.deadline = math.inf if timeout is None else self.now + timeout
        task.vain_polls = 0
        try:
            self._hand_over(self._pick(next(self._choices)))
        finally:
            task.until, task.awaited_stream, task.deadline = None, None, math.inf
        return until()

    def wait_for_work(self, until: Callable[[], bool], timeout: float | None) -> bool:
        """Like `block`, but the thread may be woken in a later example."""
        task = self.current
        task.waits_for_work = True
        try:
            return self.block(until, timeout)
        finally:
            task.waits_for_work = task.waits_outside = False

    def wait_outside(self, until: Callable[[], bool], timeout: float | None) -> bool:
        """Wait for what only real time can bring."""
        task = self.current
        task.waits_outside = self.used_real_time = True
        if not task.has_timed_out:  # or else it only polls, and no peer owes it an answer
            self._allow_real_time(_QUIET_SECONDS)
        task.has_timed_out = not self.wait_for_work(until, timeout)
        return not task.has_timed_out

    def _allow_real_time(self, seconds: float) -> None:
        self._wait_really_until = max(self._wait_really_until, real_clock() + seconds)

    def sleep(self, seconds: float) -> None:
        # Even sleep(0) takes time, or a loop around it would starve everything else.
        self.block(lambda: False, max(seconds, 1e-4))

    def polled_in_vain(self) -> None:
        self.current.vain_polls += 1
        if self.current.vain_polls > _MAX_VAIN_POLLS:
            self.sleep(_SPIN_SECONDS)

    def settle(self, seconds: float) -> None:
        """Run all that is not held back, for `seconds` of virtual time."""
        self._reset_patience()
        self._settling_until = self.now + seconds
        if self.used_real_time or (
            self.expects_unsimulated_threads and seconds > _LONG_PAUSE_SECONDS
        ):
            self._allow_real_time(min(seconds, _MAX_PAUSE_SECONDS))
        try:
            self.block(lambda: False)
        finally:
            self._settling_until = None
            self._reset_patience()

    def enter(self, task: Task) -> None:
        """Called by a new thread, which then waits for its first turn."""
        task.ident, task.scheduler = _thread.get_ident(), self
        task.baton.acquire()
        if self._closing:
            raise Killed

    def leave(self, task: Task) -> None:
        task.finished = True
        self.background.remove(task)
        self.current = self.engine if self._closing else self._pick(next(self._choices))
        self.current.baton.release()

    def close(self) -> None:
        self._closing = True
        if self.expects_unsimulated_threads:
            _parked.extend(task for task in self.background if task.waits_for_work)
            self.background = [task for task in self.background if not task.waits_for_work]
            for task in [task for task in _parked if not task.is_shared][:-_MAX_PARKED]:
                self._adopt(task)
        while self.background:
            self.current = self.background[0]
            self.current.baton.release()
            self.engine.baton.acquire()

    def _adopt(self, task: Task) -> None:
        _parked.remove(task)
        task.scheduler, task.is_shared, task.deadline = self, True, math.inf
        self.background.append(task)

    def _hand_over(self, successor: Task) -> None:
        task = self.current
        if successor is not task:
            self.current = successor
            successor.baton.release()
            task.baton.acquire()
        owner = task.scheduler or self
        if owner is not self:
            owner._join()
        if owner._closing:
            raise Killed
        if self._deadlock and task is self.engine:
            deadlock, self._deadlock = self._deadlock, None
            raise deadlock

    def _pick(self, choice: int) -> Task:
        """Step streams until a thread is chosen."""
        while True:
            options = self._free_to_run()
            actor = options[choice % len(options)] if options else self._when_idle()
            if isinstance(actor, Task):
                return actor
            if actor:
                self._in_operation = True
                try:
                    actor.step()
                finally:
                    self._in_operation = False
            choice = next(self._choices)

    def _free_to_run(self) -> list[Task | StreamQueue]:
        """The current thread comes first. This runs for every operation, so it is kept lean."""
        free: list[Task | StreamQueue] = []
        if self.background:
            free += [
                task
                for task in self.background
                if task.ready(self.now) and not (self.holds and self._stopped_by_hold(task.roles))
            ]
        if self.engine.ready(self.now):
            free.insert(0, self.engine)
        if len(free) > 1:
            free.sort(key=lambda task: task is not self.current)
        for stream in self.streams:
            is_ready = stream.done < stream.issued and stream.ready()
            if is_ready and not (self.holds and self._stopped_by_hold(stream.roles())):
                free.append(stream)
        return free

    def _stopped_by_hold(self, roles: tuple[Role, ...]) -> bool:
        held = [role for role in roles if role in self.holds]
        self.holds.update(dict.fromkeys(held, True))
        return bool(held)

    def _when_idle(self) -> Task | StreamQueue | None:
        """Nothing is free to run: end a settle, override a hold, pass time, or give up."""
        timers = [t.deadline for t in (self.engine, *self.background) if t.deadline > self.now]
        next_timer = min(timers, default=math.inf)
        if self.expects_unsimulated_threads or self.used_real_time:
            if woken := next((task for task in _parked if task.ready(-math.inf)), None):
                self._adopt(woken)
                return None
            if self._pass_real_time():
                return None
        self._wake_ups += 1
        if self._settling_until is not None:
            if next_timer > self._settling_until or self._wake_ups > _MAX_WAKE_UPS_IN_A_PAUSE:
                self.now = max(self.now, self._settling_until)
                return self.engine
        elif self._wake_ups <= _MAX_WAKE_UPS and (needed := self._needed_by_engine()):
            return needed
        elif next_timer > self._give_up_at or self._wake_ups > _MAX_WAKE_UPS:
            self._deadlock = self._describe_deadlock()
            return self.engine
        self.now = next_timer
        return None

    def _pass_real_time(self) -> bool:
        """Between steps the virtual clock stands still meanwhile. Within a call it keeps pace
        with the real one, so that the subject's timeouts mean what they say."""
        began = real_clock()
        if self._settling_until is not None:
            must_wait = began < self._wait_really_until
        else:
            on_a_socket = any(task.waits_outside for task in (self.engine, *self.background))
            on_a_lock = self.engine.waits_for_work
            patience = _SOCKET_SECONDS if on_a_socket else _OUTSIDER_SECONDS * on_a_lock
            must_wait = self.now < self._call_began + patience and not self._needed_by_engine()
        if must_wait:
            self.used_real_time = True
            real_sleep(_LOOK_EVERY_SECONDS)
            self.now += 0 if self._settling_until is not None else real_clock() - began
        return must_wait

    def _needed_by_engine(self) -> Task | StreamQueue | None:
        """The held actor that most likely keeps the engine's thread blocked.

        A subject that waits for held work is correct, so the hold yields before any timeout
        fires, and no further than it must.
        """
        if self.engine.awaited_stream:
            return self.engine.awaited_stream.bottleneck()
        for task in self.background:
            if task.ready(self.now):
                return task
        awaited = [task.awaited_stream for task in self.background if task.awaited_stream]
        return next(filter(None, (s.bottleneck() for s in (*awaited, *self.streams))), None)

    def _describe_deadlock(self) -> Deadlock:
        frames = sys._current_frames()
        lines = []
        for task in (self.engine, *self.background):
            stack = source.subject_stack(traceback.walk_stack(frames[task.ident]))
            lines.append(f"thread {task.name} waits in {source.library_call(frames[task.ident])}")
            lines.append(textwrap.indent(stack, "  "))
        return Deadlock("\n".join(lines), source.caller(frames[self.engine.ident]))
