"""ZeroMQ's request and reply sockets, on which the simulator can see a thread wait."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import zmq

from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import active

Inbox = deque[tuple["Inbox", list[bytes]]]
"""Each message comes with the inbox for its reply."""


class Network:
    """Stands in for the class `zmq.Context`, and for each of its instances."""

    def __init__(self) -> None:
        self._servers: defaultdict[str, Inbox] = defaultdict(deque)

    def __call__(self) -> "Network":
        return self

    def socket(self, kind: int) -> "Socket":
        if kind not in (zmq.REQ, zmq.REP):
            raise active().refuse(f"a ZeroMQ socket of type {zmq.SocketType(kind).name}")
        return Socket(self._servers, asks=kind == zmq.REQ)


class Socket:
    def __init__(self, servers: dict[str, Inbox], asks: bool) -> None:
        self._servers, self._asks = servers, asks
        self._inbox: Inbox = deque()
        self._peer: Inbox = deque()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"zmq.Socket.{name}")

    def setsockopt(self, option: int, value: Any) -> None:
        """None of them matters to a message that cannot be lost."""

    def bind(self, path: str) -> None:
        self._inbox = self._servers[path]

    def connect(self, path: str) -> None:
        self._peer = self._servers[path]

    def send_multipart(self, frames: Iterable[Any], flags: int = 0, copy: bool = True) -> None:
        if self._asks:  # a late reply to an abandoned request is dropped, as under REQ_CORRELATE
            self._inbox = deque()
        self._peer.append((self._inbox, [bytes(frame) for frame in frames]))

    def send(self, frame: Any, flags: int = 0, copy: bool = True) -> None:
        self.send_multipart([frame])

    def poll(self, timeout: float | None = None, flags: int = zmq.POLLIN) -> Any:
        if flags & zmq.POLLOUT:
            return zmq.POLLOUT
        seconds = None if timeout is None else timeout / 1000
        return zmq.POLLIN if active().scheduler.block(lambda: bool(self._inbox), seconds) else 0

    def recv_multipart(self, flags: int = 0, copy: bool = True) -> list[Any]:
        if not self._inbox and not self.poll(0 if flags & zmq.NOBLOCK else None):
            raise zmq.Again
        reply_to, frames = self._inbox.popleft()
        if not self._asks:
            self._peer = reply_to
        return [frame if copy else zmq.Frame(frame) for frame in frames]

    def recv(self, flags: int = 0, copy: bool = True) -> Any:
        return self.recv_multipart(flags, copy)[0]

    def close(self, linger: int | None = None) -> None:
        """A thread that is already receiving stays blocked."""
