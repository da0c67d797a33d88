"""ZeroMQ's request and reply sockets within one process, in the simulator's own time."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import zmq

from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import active

source.look_through(__name__)

Inbox = deque[tuple["Inbox", list[bytes]]]
"""Each message comes with the inbox for its reply."""


class Network:
    """Stands in for the class `zmq.Context`, and for each of its instances, on one host. TCP
    addresses reach every host of the example, and other addresses only this one."""

    def __init__(self, bench: Bench) -> None:
        self._on_any_host = bench.kept.setdefault("TCP servers", defaultdict(deque))
        self._on_this_host: defaultdict[str, Inbox] = defaultdict(deque)

    def inbox_at(self, address: str) -> Inbox:
        return (self._on_any_host if address.startswith("tcp:") else self._on_this_host)[address]

    def __call__(self) -> "Network":
        return self

    def socket(self, kind: int) -> "Socket":
        if kind not in (zmq.REQ, zmq.REP, zmq.ROUTER):
            raise active().refuse(f"a ZeroMQ socket of type {zmq.SocketType(kind).name}")
        return Socket(self, kind)

    def destroy(self, linger: int | None = None) -> None:
        """There is nothing to give back."""


class Socket:
    """A router must answer each request before it takes the next."""

    def __init__(self, network: Network, kind: int) -> None:
        self._network, self._asks = network, kind == zmq.REQ
        self._envelope = [b"peer", b""] if kind == zmq.ROUTER else []
        self._inbox: Inbox = deque()
        self._peer: Inbox = deque()
        self._timeout = math.inf

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"zmq.Socket.{name}")

    def setsockopt(self, option: int, value: Any) -> None:
        """The others do not matter to a message that cannot be lost."""
        if option == zmq.RCVTIMEO:
            self._timeout = math.inf if value < 0 else value

    def bind(self, path: str) -> None:
        self._inbox = self._network.inbox_at(path)

    def connect(self, path: str) -> None:
        self._peer = self._network.inbox_at(path)

    def send_multipart(self, frames: Iterable[Any], flags: int = 0, copy: bool = True) -> None:
        if self._asks:  # a late reply to an abandoned request is dropped, as under REQ_CORRELATE
            self._inbox = deque()
        self._peer.append((self._inbox, [bytes(frame) for frame in frames][len(self._envelope) :]))

    def send(self, frame: Any, flags: int = 0, copy: bool = True) -> None:
        self.send_multipart([frame])

    def poll(self, timeout: float | None = None, flags: int = zmq.POLLIN) -> Any:
        if flags & zmq.POLLOUT:
            return zmq.POLLOUT
        seconds = None if timeout is None else timeout / 1000
        return zmq.POLLIN if active().scheduler.block(lambda: bool(self._inbox), seconds) else 0

    def recv_multipart(self, flags: int = 0, copy: bool = True) -> list[Any]:
        if not self._inbox and not self.poll(0 if flags & zmq.NOBLOCK else self._timeout):
            raise zmq.Again
        reply_to, frames = self._inbox.popleft()
        if not self._asks:
            self._peer = reply_to
        return [frame if copy else zmq.Frame(frame) for frame in (*self._envelope, *frames)]

    def recv(self, flags: int = 0, copy: bool = True) -> Any:
        return self.recv_multipart(flags, copy)[0]

    def close(self, linger: int | None = None) -> None:
        """A thread that is already receiving stays blocked."""
