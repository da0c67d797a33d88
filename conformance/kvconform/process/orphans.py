"""Finds and removes the processes and shared memory of one child and its services."""

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from kvconform.core import shared_memory

MARKER = "KVCONFORM_FOLDER"
"""Names the child's folder. Inherited even by a process that leaves its process group."""

_GRACE_SECONDS = 5.0


def when_the_parent_dies(act: Callable[[], object]) -> None:
    """Calls `act` when the parent dies, from a thread, so that it works in a process that hangs."""

    def wait(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        act()

    _thread.start_new_thread(wait, (os.getppid(),))


def _marked_processes(folder: Path) -> list[int]:
    marker, found = os.fsencode(f"{MARKER}={folder}"), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # gone, or another user's
            if marker in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return [pid for pid in found if pid != os.getpid()]


class Orphans:
    """A file in /dev/shm is ours if it is new and one of our processes has had it open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._list = folder / "shared-memory"
        # Parent and child must agree on it, and a service may be quicker than the child.
        older = folder / "older-shared-memory"
        if not older.exists():
            older.write_bytes(os.fsencode("/".join(shared_memory.names())))
        self._older = self._seen = set(os.fsdecode(older.read_bytes()).split("/"))

    def note_own_files(self) -> None:
        """Records the child's open files now, because the child may die without another chance."""
        present = shared_memory.names()
        if any("kvconform-" not in name for name in present - self._seen):
            with self._list.open("a") as names:
                names.writelines(f"{name}\n" for name in shared_memory.in_use_by())
        self._seen = present

    def remove(self, child: int, service_groups: Collection[int] = ()) -> None:
        processes = _marked_processes(self._folder)
        ours = set().union(*map(shared_memory.in_use_by, processes))
        ours.update(self._list.read_text().splitlines() if self._list.exists() else ())
        ours |= shared_memory.named_after(child)
        groups = [-leader for leader in (child, *service_groups) if leader != os.getpid()]
        try:
            _signal([*groups, *processes], signal.SIGTERM)
            give_up_at = time.monotonic() + _GRACE_SECONDS
            while set(_marked_processes(self._folder)) - {child} and time.monotonic() < give_up_at:
                time.sleep(0.02)
        finally:  # also on a second Ctrl-C
            _signal([*groups, *_marked_processes(self._folder)], signal.SIGKILL)
            for name in ours - self._older:
                (shared_memory.FOLDER / name).unlink(missing_ok=True)


def _signal(targets: Iterable[int], number: signal.Signals) -> None:
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
