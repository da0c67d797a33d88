"""ZeroMQ's request, reply, dealer and router sockets over the embedded network."""

import contextlib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self
from unittest import mock

import zmq
import zmq.asyncio

from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import active
from kvconform_adapters.vllm.network import Exchange, Network, event_loop

source.look_through(__name__)

_FIRST_FREE_PORT = 40000


class _Message(NamedTuple):
    frames: list[bytes]
    exchange: Exchange
    client: "Socket"
    """The end that connected: the sender of a request, and the receiver of a reply."""
    request_number: int


Inbox = deque[_Message]


class Context:
    """Stands in for the class `zmq.Context`, and for each of its instances, on one host. TCP
    addresses reach every host of the example, and other addresses only this one."""

    def __init__(self, bench: Bench, network: Network, socket_class: type["Socket"]) -> None:
        self.network, self._socket_class = network, socket_class
        self.on_any_host = bench.kept.setdefault("TCP servers", defaultdict(deque))
        self._on_this_host: defaultdict[str, Inbox] = defaultdict(deque)

    def inbox_at(self, address: str) -> Inbox:
        return (self.on_any_host if address.startswith("tcp:") else self._on_this_host)[address]

    def __call__(self) -> Self:
        return self

    def socket(self, kind: int) -> "Socket":
        if kind not in (zmq.REQ, zmq.REP, zmq.DEALER, zmq.ROUTER):
            raise active().refuse(f"a ZeroMQ socket of type {zmq.SocketType(kind).name}")
        return self._socket_class(self, kind)

    def get(self, option: int) -> int:
        """Each option is a limit, and there is none."""
        return 1 << 16

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None: ...

    set = term = destroy = _do_nothing


class Socket:
    """A message that is lost takes its connection with it, which a monitor reports."""

    def __init__(self, context: Context, kind: int) -> None:
        self._context, self._network, self._kind = context, context.network, kind
        self._inbox: Inbox = deque()
        self._address = ""
        self._seconds = {zmq.RCVTIMEO: math.inf, zmq.HEARTBEAT_TIMEOUT: math.inf}
        self._requests_sent = 0
        self._has_lost_a_message = False
        self._to_answer: dict[bytes, _Message] = {}
        """Each client's last request, by the client's identity."""
        self._identities: defaultdict[Socket, int] = defaultdict(itertools.count(1).__next__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"zmq.Socket.{name}")

    def __enter__(self) -> Self:
        return self

    def close(self, *args: Any, **kwargs: Any) -> None:
        """Drops what it has not been able to send. A thread that is receiving stays blocked."""
        if self._address and not self._network.faults.is_up:
            inbox = self._context.inbox_at(self._address)
            for message in [message for message in inbox if message.client is self]:
                inbox.remove(message)

    __exit__ = close

    def disable_monitor(self) -> None: ...

    def setsockopt(self, option: zmq.SocketOption, value: Any) -> None:
        if option in self._seconds:
            self._seconds[option] = math.inf if value < 0 else value / 1000

    def bind(self, address: str) -> None:
        self._inbox = self._context.inbox_at(address)

    def bind_to_random_port(self, host: str) -> int:
        port = _FIRST_FREE_PORT + len(self._context.on_any_host)
        self.bind(f"{host}:{port}")
        return port

    def connect(self, address: str) -> None:
        self._address = address

    def has_lost_its_peer(self) -> bool:
        is_silent = self._network.seconds_down > self._seconds[zmq.HEARTBEAT_TIMEOUT]
        return self._has_lost_a_message or is_silent

    def _envelope(self, identity: bytes, client: "Socket") -> list[bytes]:
        if self._kind != zmq.ROUTER:
            return []
        return [identity, b""] if client._kind == zmq.REQ else [identity]

    def _send(self, parts: Iterable[Any]) -> None:
        frames = [bytes(part) for part in parts]
        if self._address:
            self._requests_sent += 1
            while self._kind == zmq.REQ and self._is_readable():  # replies that came too late
                self._inbox.popleft()
            inbox, client, number = self._context.inbox_at(self._address), self, self._requests_sent
        else:
            identity = frames[0] if self._kind == zmq.ROUTER else b""
            _, _, client, number = self._to_answer[identity]
            inbox, frames = client._inbox, frames[len(self._envelope(identity, client)) :]
        exchange = self._network.exchange(not client._address.startswith("tcp:"))
        client._has_lost_a_message |= exchange.has_failed
        if not exchange.has_failed:
            inbox.append(_Message(frames, exchange, client, number))

    def _next_message(self) -> _Message | None:
        """Each connection keeps its order."""
        held_up: list[Socket] = []
        for message in self._inbox:
            if message.client not in held_up and self._network.has_arrived(message.exchange):
                return message
            held_up.append(message.client)
        return None

    def _is_readable(self) -> bool:
        return bool(self._inbox and self._next_message())

    def _take(self, copy: bool) -> list[Any] | None:
        """As under REQ_CORRELATE, a stale reply shows in a poll, and is then dropped."""
        while message := self._next_message():
            self._inbox.remove(message)
            if self._kind == zmq.REQ and message.request_number != self._requests_sent:
                continue
            is_a_router = self._kind == zmq.ROUTER
            identity = b"%d" % self._identities[message.client] if is_a_router else b""
            self._to_answer[identity] = message
            frames = self._envelope(identity, message.client) + message.frames
            return [frame if copy else zmq.Frame(frame) for frame in frames]
        return None


class BlockingSocket(Socket):
    def send_multipart(self, frames: Iterable[Any], flags: int = 0, copy: bool = True) -> None:
        self._send(frames)

    def send(self, frame: Any, flags: int = 0, copy: bool = True) -> None:
        self._send([frame])

    def poll(self, timeout: float | None = None, flags: int = zmq.POLLIN) -> Any:
        if flags & zmq.POLLOUT:
            return zmq.POLLOUT
        seconds = None if timeout is None else timeout / 1000
        return zmq.POLLIN if self._network.wait(self._is_readable, seconds) else 0

    def recv_multipart(self, flags: int = 0, copy: bool = True) -> list[Any]:
        seconds = 0 if flags & zmq.NOBLOCK else self._seconds[zmq.RCVTIMEO]
        while (frames := self._take(copy)) is None:
            if not self._network.wait(self._is_readable, seconds):
                raise zmq.Again
        return frames

    def recv(self, flags: int = 0, copy: bool = True) -> Any:
        return self.recv_multipart(flags, copy)[0]


class AsyncSocket(Socket):
    async def send_multipart(self, frames: Iterable[Any]) -> None:
        self._send(frames)

    async def send(self, frame: Any) -> None:
        self._send([frame])

    async def recv_multipart(self, copy: bool = True) -> list[Any]:
        while (frames := self._take(copy)) is None:
            if not await event_loop.until(self._is_readable, self._seconds[zmq.RCVTIMEO]):
                raise zmq.Again
        return frames

    async def recv(self, copy: bool = True) -> Any:
        return (await self.recv_multipart(copy))[0]

    def get_monitor_socket(self, events: int) -> "_Monitor":
        return _Monitor(self)


class _Monitor:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket

    def close(self, linger: int | None = None) -> None: ...

    async def recv_multipart(self) -> list[bytes]:
        await event_loop.until(self._socket.has_lost_its_peer)
        return [zmq.EVENT_DISCONNECTED.to_bytes(6, "little"), b""]


@contextlib.contextmanager
def on_a_new_host(bench: Bench, network: Network) -> Iterator[None]:
    with (
        mock.patch.object(zmq, "Context", Context(bench, network, BlockingSocket)),
        mock.patch.object(zmq.asyncio, "Context", Context(bench, network, AsyncSocket)),
    ):
        yield
