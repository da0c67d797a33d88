"""The subject's file I/O: holding a writer, failing a call, and noting one that blocks."""

import builtins
import contextlib
import errno
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from kvconform.sim.simulation import active, local
from kvconform.trace import IoKind


def _holding(original: Callable[..., Any], writes: Callable[..., Any]) -> Any:
    def open_and_stop(*args: Any, **kwargs: Any) -> Any:
        opened = original(*args, **kwargs)
        if local.simulation and writes(*args, **kwargs):
            local.simulation.scheduler.stop_if_held("file")
        return opened

    return open_and_stop


@contextlib.contextmanager
def stopping_writers() -> Iterator[None]:
    """Holds a background thread that has opened a file for writing, and so made it visible."""
    as_file = _holding(io.open, lambda file, mode="r", *_, **__: set(mode) & set("wxa"))
    as_descriptor = _holding(os.open, lambda path, flags, *_, **__: flags & os.O_CREAT)
    with (
        mock.patch.object(io, "open", as_file),
        mock.patch.object(builtins, "open", as_file),
        mock.patch.object(os, "open", as_descriptor),
    ):
        yield


def _error(kind: IoKind) -> OSError:
    number = errno.ENOSPC if kind == "file_write" else errno.EIO
    return OSError(number, f"{os.strerror(number)} (a fault injected by kvconform)")


def _first_half(data: Any) -> bytes:
    whole = b"".join(data) if isinstance(data, list | tuple) else bytes(memoryview(data))
    return whole[: len(whole) // 2]


class _FullDisk(io.FileIO):
    """Takes half of what is first written to it."""

    def write(self, data: Any) -> int:
        if not self.tell():
            super().write(_first_half(data))
        raise _error("file_write")


class _Folder:
    """Wrappers for the calls that reach the files in one folder."""

    def __init__(self, path: str) -> None:
        self._prefix = f"{Path(path).resolve()}/"

    def holds(self, file: Any) -> bool:
        if not (local.simulation and isinstance(file, int | str | os.PathLike)):
            return False
        with contextlib.suppress(OSError):
            path = Path(f"/proc/self/fd/{file}").readlink() if isinstance(file, int) else file
            return str(path).startswith(self._prefix)
        return False

    def _fails(self, file: Any, kind: IoKind | None) -> bool:
        if not self.holds(file):
            return False
        active().note_blocking("a file")
        return kind is not None and active().io.fails(kind)

    def looking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._fails(next(iter(args), None), None)
            return original(*args, **kwargs)

        return call

    def reading(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(descriptor: int, *args: Any) -> Any:
            if self._fails(descriptor, "file_read"):
                raise _error("file_read")
            return original(descriptor, *args)

        return call

    def writing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(descriptor: int, data: Any, *args: Any) -> Any:
            if not self._fails(descriptor, "file_write"):
                return original(descriptor, data, *args)
            with contextlib.suppress(OSError):  # O_DIRECT takes only whole pages
                half = _first_half(data)
                original(descriptor, [half] if isinstance(data, list | tuple) else half, *args)
            raise _error("file_write")

        return call

    def opening(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            kind: IoKind = "file_write" if set(mode) & set("wxa+") else "file_read"
            if not self._fails(file, kind):
                return original(file, mode, *args, **kwargs)
            if mode in ("wb", "xb"):
                return _FullDisk(file, mode[0])
            raise _error(kind)

        return call


@contextlib.contextmanager
def watching(path: str) -> Iterator[None]:
    """Native code, such as SQLite's, goes past this."""
    folder = _Folder(path)
    wrappers: dict[str, Any] = {
        **dict.fromkeys(("stat", "open", "listdir", "scandir"), folder.looking),
        **dict.fromkeys(("read", "readv", "pread", "preadv"), folder.reading),
        **dict.fromkeys(("write", "writev", "pwrite", "pwritev"), folder.writing),
    }
    as_file = folder.opening(io.open)
    with (
        mock.patch.multiple(os, **{n: wrap(getattr(os, n)) for n, wrap in wrappers.items()}),
        mock.patch.object(io, "open", as_file),
        mock.patch.object(builtins, "open", as_file),
    ):
        yield
