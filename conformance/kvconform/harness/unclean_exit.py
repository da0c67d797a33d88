"""What a killed engine leaves to the next.

Engines share this process, so one cannot really be killed: its threads and module state would be
missed by the next. It is shut down in good order instead, and then the files are put back as they
were at the moment of the kill.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from unittest import mock

from kvconform import trace
from kvconform.core import shared_memory
from kvconform.protocols import Bench


class UncleanExit:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._left: dict[Path, int] = {}
        """The files in /dev/shm that only a shutdown removes, with their inodes."""

    @contextlib.contextmanager
    def undoing_what_follows(self) -> Iterator[None]:
        with self._keeping_the_folder(), self._keeping_shared_memory():
            yield

    @contextlib.contextmanager
    def _keeping_the_folder(self) -> Iterator[None]:
        folder = self._bench.kept.get("folder")
        with tempfile.TemporaryDirectory() as copy:
            if folder:
                shutil.copytree(folder, copy, True, ignore=_special_files, dirs_exist_ok=True)
            yield
            if folder:
                shutil.rmtree(folder)
                shutil.copytree(copy, folder, symlinks=True)

    @contextlib.contextmanager
    def _keeping_shared_memory(self) -> Iterator[None]:
        own = shared_memory.named_after(os.getpid()) | shared_memory.in_use_by()
        links = {
            shared_memory.FOLDER / name: shared_memory.FOLDER / f"kvconform-{os.getpid()}-kept-{n}"
            for n, name in enumerate(sorted(own & shared_memory.names()))
            if (shared_memory.FOLDER / name).is_file()
        }
        for path, link in links.items():
            link.hardlink_to(path)
            self._bench.cleanup.callback(link.unlink, missing_ok=True)
        with mock.patch.object(
            resource_tracker, "unregister", wraps=resource_tracker.unregister
        ) as unregister:
            yield
        # Python's resource tracker outlives a killed process, and removes these for it.
        tracked = {call.args[0].lstrip("/") for call in unregister.call_args_list}
        for path, link in links.items():
            if not path.exists() and path.name not in tracked:
                self._left[path] = link.rename(path).stat().st_ino
                self._bench.cleanup.callback(path.unlink, missing_ok=True)
            link.unlink(missing_ok=True)

    def report_what_is_left(self) -> None:
        """Call it once the next engine has started."""
        in_use = shared_memory.in_use_by()
        unused = [path for path in self._left if path.exists() and path.name not in in_use]
        sizes = [path.stat().st_size for path in unused if path.stat().st_ino == self._left[path]]
        self._bench.trace.emit(trace.LeftBehind(sizes))


def _special_files(folder: str, names: list[str]) -> list[str]:
    return [
        name for name in names if Path(folder, name).is_socket() or Path(folder, name).is_fifo()
    ]
