"""Finds the connector's function that handled an injected fault, such as a reset or an abort.

Such a function launches no copy, so no event names it, yet a fix often changes it.
"""

import contextlib
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType

from kvconform.core import source
from kvconform.coverage import probes


def _is_the_connectors(frame: FrameType) -> bool:
    path = source.path_of(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    return path in probes.measured and probes.measured[path].is_whole


def _is_polled(frame: FrameType) -> bool:
    """Whether it runs under `Engine.has_work`, which the harness calls with or without a fault."""
    return any(outer.f_code.co_name == "has_work" for outer, _ in traceback.walk_stack(frame))


@contextlib.contextmanager
def busiest_function() -> Iterator[list[source.Site]]:
    """Gives a list that afterwards holds the connector's function that made the most calls,
    followed by its callers. The list stays empty if none of the connector's code ran."""
    calls = Counter[CodeType]()
    stacks: dict[CodeType, list[source.Site]] = {}

    def note(frame: FrameType, event: str, argument: object) -> None:
        is_first_call = event == "call" and frame.f_code not in stacks
        if is_first_call and _is_the_connectors(frame) and not _is_polled(frame):
            stacks[frame.f_code] = source.callers()
        caller = frame.f_back if event == "call" else frame if event == "c_call" else None
        if caller and caller.f_code in stacks:
            calls[caller.f_code] += 1

    busiest, profiler = list[source.Site](), sys.getprofile()
    if profiler is None:  # a profiler that is written in C could not be put back
        sys.setprofile(note)
    try:
        yield busiest
    finally:
        if profiler is None:
            sys.setprofile(None)
    if stacks:
        busiest += stacks[max(stacks, key=calls.__getitem__)]
