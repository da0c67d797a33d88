"""Finds out whether a subject's store is the run's own, so that a case may destroy what it holds.

It is if the config names no place outside the run, and if the subject stores and loads a prompt
without writing a file or opening a connection there. Its store is then in memory, under `{tmp}`,
or behind a service that the run has started.
"""

import contextlib
import ipaddress
import os
import re
import socket
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kvconform import trace
from kvconform.core import shared_memory, source
from kvconform.core.errors import Unmodelled
from kvconform.protocols import Bench

DESTRUCTIVE = ("external reset", "kill")
"""`evict` and `damage` reach only the stores that the run has made."""
HOW_TO_ALLOW = "If nothing else uses that store, set scratch_store = true in the settings"
_CHANGES_A_PATH = {
    *(f"os.{name}" for name in ("mkdir", "remove", "rename", "rmdir", "truncate")),
    *("shutil.rmtree", "sqlite3.connect"),
}
_WATCHED = frozenset({*_CHANGES_A_PATH, "open", "socket.connect"})
_ADDRESS = re.compile(r"(?:\w+://)?(?:[^/@]*@)?(\[.*\]|[\w.-]+):(\d+)(?:/.*)?")
_NAME_CODE = re.compile("module_path|^(PYTHON|LD_LIBRARY_)?PATH$")
_DESCRIPTORS = Path("/proc/self/fd")


def _open_descriptors() -> Iterator[tuple[int, str]]:
    for link in list(_DESCRIPTORS.glob("*")):
        with contextlib.suppress(OSError):  # such as the listing's own
            yield int(link.name), str(link.readlink())


def _sockets() -> Iterator[socket.socket]:
    for descriptor, target in _open_descriptors():
        with contextlib.suppress(OSError):
            if target.startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    yield copy


def _listening_ports() -> set[int]:
    listening = (s for s in _sockets() if s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return {s.getsockname()[1] for s in listening if s.family != socket.AF_UNIX}


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:"))
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def _values_in(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(config, dict | list):
        items = config.items() if isinstance(config, dict) else ((key, item) for item in config)
        for inner_key, item in items:
            yield from _values_in(item, inner_key)
    elif not _NAME_CODE.search(key):
        yield key, config


class StoreWatch:
    """Make it before the subject is imported, which may open a connection."""

    _current: "StoreWatch | None" = None
    _is_hooked = False

    def __init__(self, own_ports: Collection[int]) -> None:
        self.outside: str | None = None
        """The first sign that the store is not the run's own."""
        self._own_ports = set(own_ports)
        self._own_folders = os.path.realpath(tempfile.gettempdir()), "/dev", "/proc"
        self._older_descriptors = {target for _, target in _open_descriptors()}
        self._older_shared_memory = shared_memory.names()
        self._guarded: trace.Trace | None = None

    def _is_own_path(self, path: Any) -> bool:
        real = Path(os.path.realpath(os.fsdecode(path)))
        if real.is_relative_to(shared_memory.FOLDER):
            return self._older_shared_memory.isdisjoint(real.parts[3:4])
        return "__pycache__" in real.parts or any(map(real.is_relative_to, self._own_folders))

    def _is_own_address(self, address: Any) -> bool:
        if not isinstance(address, tuple):
            return not address or (isinstance(address, str) and self._is_own_path(address))
        host, port = address[:2]
        return _is_loopback(str(host)) and (port in self._own_ports or port in _listening_ports())

    def _names_a_place_outside(self, key: str, value: Any) -> bool:
        text = str(value).removeprefix("file://").removeprefix("ipc://")
        if text.startswith(("/", "~", "./", "../")):
            return not self._is_own_path(Path(text).expanduser())
        if address := _ADDRESS.fullmatch(text):
            return not self._is_own_address((address[1], int(address[2])))
        if re.search(r"(^|[_.])port$", key.lower()) and text.isdecimal():
            return int(text) not in {0, *self._own_ports}
        return "://" in text and not _is_loopback(text.partition("://")[2])

    def read(self, *configs: Any) -> None:
        """Notes outside places that the config names, which native code may reach without a
        trace."""
        for key, value in _values_in(list(configs)):
            if self._names_a_place_outside(key, value):
                self._note(f"{key} names a place outside this run")

    def _note(self, sign: str) -> None:
        self.outside = self.outside or sign
        if self._guarded:
            reason = f"an external reset was stopped, because {sign}. {HOW_TO_ALLOW}"
            self._guarded.emit(trace.Inconclusive(reason))
            raise Unmodelled(reason)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            if not self._is_own_address(arguments[1]):
                self._note(f"the connector connects to {arguments[1]}")
            return
        path = arguments[0]
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read or isinstance(path, int) or path == ":memory:":
            return
        if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # within an open folder
            path = _DESCRIPTORS / str(arguments[1]) / os.fsdecode(path)
        if not self._is_own_path(path):
            self._note(f"the connector writes to {Path(os.fsdecode(path)).absolute().parent}")

    def _look_at_descriptors(self, event: object) -> None:
        """Notes open files and sockets, because native code opens them with no audit event."""
        for descriptor, target in _open_descriptors():
            with contextlib.suppress(OSError):
                mode = (_DESCRIPTORS / str(descriptor)).lstat().st_mode
                is_a_file = target.startswith("/") and not target.endswith(" (deleted)")
                is_new = is_a_file and target not in self._older_descriptors
                if is_new and mode & stat.S_IWUSR and not self._is_own_path(target):
                    self._note(f"the connector writes to {Path(target).parent}")
        listening = _listening_ports()
        for each in _sockets():
            with contextlib.suppress(OSError):  # it is not connected
                is_new = f"socket:[{os.fstat(each.fileno()).st_ino}]" not in self._older_descriptors
                is_accepted = each.family != socket.AF_UNIX and each.getsockname()[1] in listening
                if is_new and not (is_accepted or self._is_own_address(each.getpeername())):
                    self._note(f"the connector connects to {each.getpeername()}")

    @staticmethod
    def _hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _WATCHED and StoreWatch._current and source.caller(sys._getframe(1)):
            StoreWatch._current._on_audit_event(event, arguments)

    def watch(self, bench: Bench) -> None:
        """Notes the outside places that a probing example reaches. Such an example destroys
        nothing."""
        if not StoreWatch._is_hooked:  # Python cannot remove such a hook
            StoreWatch._is_hooked = True
            sys.addaudithook(StoreWatch._hook)
        StoreWatch._current = self
        bench.cleanup.callback(setattr, StoreWatch, "_current", None)
        bench.trace.listen(trace.Rested, self._look_at_descriptors)

    def guard(self, bench: Bench) -> None:
        """Stops a reset that reaches outside a store which had seemed to be the run's own."""

        def arm(event: trace.Disturbed) -> None:
            if "external reset" in event.faults and not self._guarded:
                self.watch(bench)
                self._guarded = bench.trace
                bench.cleanup.callback(setattr, self, "_guarded", None)
                self._look_at_descriptors(event)

        bench.trace.listen(trace.Disturbed, arm)
