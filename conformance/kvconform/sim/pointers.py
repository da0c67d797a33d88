"""`ctypes`'s own copies, as accesses by the host that the race detector sees."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from kvconform.core import source
from kvconform.sim.simulation import local

Ends = Callable[..., tuple[Sequence[Any], Sequence[Any], int]]
"""From a function's arguments: the pointers that it reads, those that it writes, and the size."""

_FUNCTIONS: dict[str, Ends] = {
    "memmove": lambda target, origin, size: ([origin], [target], size),
    "memset": lambda target, value, size: ([], [target], size),
    "string_at": lambda ptr, size=-1: ([ptr], [], size),
}


def _seen(name: str, ends: Ends) -> Callable[..., Any]:
    original = getattr(ctypes, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        simulation = local.simulation
        if not simulation or source.is_called_by_a_library() or not source.caller():
            return original(*args, **kwargs)
        *sides, size = ends(*args, **kwargs)
        size = getattr(size, "value", size)
        memories = simulation.device_memory, simulation.pinned_memory
        reads, writes = (
            [
                (start, start + size)
                for start in (ctypes.cast(p, ctypes.c_void_p).value or 0 for p in side)
                if size > 0 and any(memory.covers(start) for memory in memories)
            ]
            for side in sides
        )
        if not (reads or writes):
            return original(*args, **kwargs)
        return simulation.run_on_host(
            f"ctypes.{name}", lambda: original(*args, **kwargs), lambda: (reads, writes)
        )

    return staticmethod(call)


def install() -> None:
    for name, ends in _FUNCTIONS.items():
        setattr(ctypes, name, _seen(name, ends))
