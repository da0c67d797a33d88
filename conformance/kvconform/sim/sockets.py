"""Lets the other simulated threads run while one waits on a real socket or descriptor."""

import contextlib
import errno
import importlib
import select
import selectors
import socket
import weakref
from collections.abc import Callable
from typing import Any

from kvconform.core import source
from kvconform.sim.simulation import active, local

_real_select = select.select
_sending: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _wait(look: Callable[[], Any], timeout: float | None) -> Any:
    """Call `look`, which must not block, until it finds something or `timeout` passes."""

    def is_ready() -> bool:
        try:
            return bool(look())
        except Exception:  # closed by another thread: the waiter is the one to be told
            return True

    assert local.simulation
    if timeout is not None and timeout <= 0:
        local.simulation.scheduler.polled_in_vain()
    elif not is_ready():
        local.simulation.scheduler.wait_outside(is_ready, timeout)
    return look()


def _replace(owner: Any, name: str, simulated: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if local.simulation is None:
            return original(*args, **kwargs)
        return simulated(original, *args, **kwargs)

    setattr(owner, name, call)


def _select(original: Any, read: Any, write: Any, error: Any, timeout: float | None = None) -> Any:
    _wait(lambda: any(original(read, write, error, 0)), timeout)
    return original(read, write, error, 0)


def _selector(original: Any, selector: Any, timeout: float | None = None) -> Any:
    return _wait(lambda: original(selector, 0), timeout)


def _receive(original: Any, sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
    timeout = sock.gettimeout()
    # An encrypted socket may have bytes in its own buffer, which select does not see.
    can_wait = timeout != 0 and not hasattr(sock, "pending")

    def is_ready() -> bool:
        return sock.fileno() < 0 or bool(_real_select([sock], [], [], 0)[0])

    _sending.discard(sock)
    if can_wait:
        active().note_blocking("a socket")
    if can_wait and not _wait(is_ready, timeout):
        raise TimeoutError("timed out")
    return original(sock, *args, **kwargs)


def _send(original: Any, sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
    """Only a request's first send fails, so that a connection which outlives the example is left
    between two requests."""
    is_first = sock not in _sending and sock.family != socket.AF_UNIX
    if is_first and active().io.fails("socket"):
        raise ConnectionResetError(errno.ECONNRESET, "Connection reset (injected by kvconform)")
    _sending.add(sock)
    return original(sock, *args, **kwargs)


def _install_zmq(zmq: Any) -> None:
    def seconds(milliseconds: float | None) -> float | None:
        return None if milliseconds is None or milliseconds < 0 else milliseconds / 1000

    def poll(original: Any, poller: Any, timeout: float | None = None) -> Any:
        return _wait(lambda: original(poller, 0), seconds(timeout))

    def receive(original: Any, sock: Any, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
        if not flags & zmq.NOBLOCK:
            active().note_blocking("a socket")
            _wait(lambda: sock.get(zmq.EVENTS) & zmq.POLLIN, seconds(sock.get(zmq.RCVTIMEO)))
        return original(sock, flags | zmq.NOBLOCK, *args, **kwargs)

    _replace(zmq.Poller, "poll", poll)
    _replace(zmq.Socket, "recv", receive)
    source.look_through("zmq")


def install() -> None:
    _replace(select, "select", _select)
    # asyncio, socketserver and multiprocessing wait through these.
    for name in ("PollSelector", "EpollSelector", "KqueueSelector"):
        if hasattr(selectors, name):
            _replace(getattr(selectors, name), "select", _selector)
    for name in ("recv", "recv_into", "recvfrom", "accept"):
        _replace(socket.socket, name, _receive)
    for name in ("send", "sendall"):
        _replace(socket.socket, name, _send)
    with contextlib.suppress(ImportError):
        _install_zmq(importlib.import_module("zmq"))
