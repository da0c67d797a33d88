"""The reference engine over a store that each external reset destroys."""

import dataclasses
import os
import socket
import tempfile
from pathlib import Path

from kvconform.config.plugins import load_subject

IN_MEMORY = {}


def _with(use, destroy):
    right = load_subject("reference", None)

    class Engine:
        def __init__(self, setup, bench):
            self._real, self._store = right.engine(setup, bench), use()

        def __getattr__(self, name):
            return getattr(self._real, name)

        def reset(self, external, running):
            if external:
                destroy(self._store)
            return self._real.reset(external, running)

    alone = {"name": "mine", "queue": None, "ring": None, "control": None}
    return dataclasses.replace(right, engine=Engine, keeps_state=True, **alone)


def _write_into(folder):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "page").write_text("KV")
    return folder


def _empty(folder):
    for path in Path(folder).iterdir():
        path.unlink()


def in_a_folder():
    return _with(lambda: _write_into("store"), _empty)


def in_a_temporary_folder():
    return _with(lambda: _write_into(Path(tempfile.gettempdir(), "store")), _empty)


def in_memory():
    return _with(lambda: IN_MEMORY, dict.clear)


def behind_a_connection():
    """Opened as it is loaded, as a native client's might be. The port is in the file `port`."""
    connection = socket.create_connection(("127.0.0.1", int(Path("port").read_text())))
    return _with(lambda: connection, lambda store: store.send(b"FLUSHALL"))


def written_by_native_code():
    return _with(lambda: os.environ["STORE"], _empty)


def touched_only_by_its_reset():
    return _with(lambda: "store", _empty)
