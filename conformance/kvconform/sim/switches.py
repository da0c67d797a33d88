"""Takes the GIL from a thread within the connector's own code, wherever CPython could.

That is as a function begins, at a loop's jump back, and after a call of anything but a Python
function. Tracing is slow, so only examples that ask for it and have threads pay.
"""

import contextlib
import dis
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from kvconform.core import source
from kvconform.sim.scheduler import Task
from kvconform.sim.simulation import Simulation, local
from kvconform.trace import Unseen

_PAUSE_SECONDS = 0.002  # two engine steps
_MOST_SWITCHES = 64
_TRACED_ALREADY = "thread switches between lines, because coverage or a debugger traces the threads"


@functools.cache
def _points(code: CodeType) -> tuple[set[int], set[int]]:
    """The offsets that follow a call, and those of jumps back."""
    instructions = list(dis.get_instructions(code))
    calls = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
    return (
        {
            after.offset
            for before, after in itertools.pairwise(instructions)
            if before.opname in calls
        },
        {jump.offset for jump in instructions if "JUMP_BACKWARD" in jump.opname},
    )


class Switches:
    def __init__(self, simulation: Simulation, counts: Sequence[int]) -> None:
        self._scheduler = simulation.scheduler
        self._counts = itertools.islice(itertools.cycle(counts), _MOST_SWITCHES)
        self._count: int | None = next(self._counts)
        self._passed = 0
        self._last_task: Task | None = None
        self._has_had_its_pause: Task | None = None
        self._is_engine_paused = False
        self.returned_to: FrameType | None = None

    def point(self) -> None:
        scheduler = self._scheduler
        task = scheduler.current
        if task is not self._last_task:
            self._last_task, self._passed, self._has_had_its_pause = task, 0, None
        if self._is_engine_paused or task is self._has_had_its_pause or not scheduler.can_switch:
            return
        self._passed += 1
        if self._passed != self._count or _is_importing():
            return
        self._count, self._passed = next(self._counts, None), 0
        if task is scheduler.engine:
            self._is_engine_paused = True
            try:
                scheduler.settle(0)
            finally:
                self._is_engine_paused = False
        else:
            scheduler.sleep(_PAUSE_SECONDS)
            self._last_task = self._has_had_its_pause = task


def _is_importing() -> bool:
    """Another thread would then wait for a lock that the simulator cannot see."""
    frames = traceback.walk_stack(sys._getframe())
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in frames)


def _switches() -> Switches | None:
    return local.simulation.switches if local.simulation else None


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package not in source.own_packages or not (switches := _switches()):
        return None
    frame.f_trace = _within  # first, or Python 3.13 gives no opcodes in a function's first call
    frame.f_trace_lines, frame.f_trace_opcodes = False, True
    switches.point()
    return _within


def _within(frame: FrameType, event: str, argument: Any) -> Any:
    if not (switches := _switches()):
        return None
    if event == "return":
        switches.returned_to = frame.f_back
    elif event == "opcode":
        after_calls, jumps_back = _points(frame.f_code)
        has_returned, switches.returned_to = switches.returned_to is frame, None
        if frame.f_lasti in jumps_back or (frame.f_lasti in after_calls and not has_returned):
            switches.point()
    return _within


def trace_this_thread(simulation: Simulation) -> None:
    if not simulation.switches or sys.gettrace() is _on_call:
        return
    if sys.gettrace():
        simulation.trace.emit(Unseen(_TRACED_ALREADY))
        return
    sys._getframe().f_trace_opcodes = True  # Python 3.12 gives opcodes only if it has seen this
    sys.settrace(_on_call)


@contextlib.contextmanager
def on_the_engines_thread(simulation: Simulation) -> Iterator[None]:
    if simulation.switches and simulation.scheduler.background:
        trace_this_thread(simulation)
    try:
        yield
    finally:
        if sys.gettrace() is _on_call:
            sys.settrace(None)
