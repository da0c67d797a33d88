"""Ends a subject's start-up if it only keeps knocking at a server that is not there."""

import contextlib
import functools
import socket
import threading
from collections.abc import Iterator
from time import monotonic as real_clock
from typing import Any

_PATIENCE_SECONDS = 3
_starting = threading.local()


class Unreachable(BaseException):
    """Not an `Exception`, so that it gets out of the subject's retry loop."""


@functools.cache
def _watch_connections() -> None:
    connect = socket.socket.connect

    def watched(sock: socket.socket, address: Any) -> None:
        try:
            connect(sock, address)
        except ConnectionRefusedError:
            since = getattr(_starting, "refused_since", {}).setdefault(address, real_clock())
            if real_clock() - since > _PATIENCE_SECONDS:
                raise Unreachable(
                    f"each connection to {address} was refused; is its server up?"
                ) from None
            raise

    socket.socket.connect = watched  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def giving_up_soon() -> Iterator[None]:
    _watch_connections()
    _starting.refused_since = {}
    try:
        yield
    finally:
        del _starting.refused_since
