"""A NIXL agent whose transfers are copies on the simulator, which a case can hold or fail."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import NETWORK_STREAMS, DeviceError, active
from kvconform.sim.streams import Mark
from kvconform_adapters.vllm.network import Exchange, Network

_LOCAL = "NIXL_INIT_AGENT"
Piece = tuple[int, int]
"""An address and a length."""


class NixlError(Exception):
    """The library raises for every error. It never answers "ERR"."""


class Fabric:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.agents: dict[str, Agent] = {}
        self.streams = itertools.cycle(NETWORK_STREAMS)

    def post(self) -> Exchange:
        """What becomes of a notification, or of the one that follows a transfer."""
        if self.network.faults.is_up and (exchange := self.network.exchange()).mishap != "refused":
            return exchange
        raise NixlError("NIXL_ERR_REMOTE_DISCONNECT")


class _Notification(NamedTuple):
    sender: str
    message: bytes
    exchange: Exchange
    after: Mark | None = None
    """The end of the transfer that it follows."""


@dataclass(eq=False)
class _Descriptors:
    agent: str
    pieces: list[Piece]


@dataclass(eq=False)
class _Transfer:
    peer: str
    targets: list[Piece]
    sources: list[Piece]
    notification: bytes
    done: Mark | None = None
    has_failed: bool = False
    """It shows at `done`, when the part that got through has landed."""


def _pieces(rows: Iterable[Sequence[Any]]) -> list[Piece]:
    """A row is an address, a length and a device, and may go on with a stride and a count."""
    pieces = []
    for address, length, _, *rest in rows:
        stride, count = map(int, rest) if len(rest) == 2 else (0, 1)
        pieces += [(int(address) + index * stride, int(length)) for index in range(count)]
    return pieces


class Agent:
    def __init__(self, fabric: Fabric, name: str, config: Any = None) -> None:
        self._simulation, self._fabric, self._name = active(), fabric, name
        self._inbox: list[_Notification] = []
        self._registered: list[Piece] = []
        self._peers: set[str] = set()
        fabric.agents[name] = self
        self._simulation.loads_come_over_a_network = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"nixl_agent.{name}")

    def register_memory(self, rows: Any, *args: Any, **kwargs: Any) -> Any:
        self._registered += _pieces(rows)
        return rows

    def deregister_memory(self, rows: Any, *args: Any, **kwargs: Any) -> None:
        gone = set(_pieces(rows))
        self._registered = [piece for piece in self._registered if piece not in gone]

    def _has_registered(self, pieces: Iterable[Piece]) -> bool:
        regions = self._registered
        return all(any(s <= a and a + n <= s + size for s, size in regions) for a, n in pieces)

    def release_dlist_handle(self, handle: _Descriptors) -> None:
        """It needs no freeing."""

    def release_xfer_handle(self, handle: _Transfer) -> None:
        if handle.done and not self._simulation.query(handle.done):
            raise NixlError("NIXL_ERR_REPOST_ACTIVE")

    def get_reg_descs(self, rows: Any, mem_type: str | None = None) -> Any:
        return rows

    get_xfer_descs = get_reg_descs

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        self._peers.add(metadata.decode())
        return metadata.decode()

    def remove_remote_agent(self, agent: str) -> None:
        self._peers.discard(agent)

    def check_remote_metadata(self, agent: str) -> bool:
        return agent in self._peers

    def prep_xfer_dlist(self, agent: str, rows: Any, mem_type: str | None = None) -> _Descriptors:
        descriptors = _Descriptors(self._name if agent == _LOCAL else agent, _pieces(rows))
        if not self._fabric.agents[descriptors.agent]._has_registered(descriptors.pieces):
            raise NixlError("NIXL_ERR_NOT_FOUND")
        return descriptors

    def make_prepped_xfer(
        self,
        operation: str,
        local: _Descriptors,
        local_indices: Sequence[int],
        remote: _Descriptors,
        remote_indices: Sequence[int],
        notif_msg: bytes = b"",
    ) -> _Transfer:
        if remote.agent not in {self._name, *self._peers}:
            raise NixlError("NIXL_ERR_NOT_FOUND")
        if not all(
            0 <= index < len(side.pieces)
            for side, indices in ((local, local_indices), (remote, remote_indices))
            for index in indices
        ):
            raise NixlError("NIXL_ERR_INVALID_PARAM")
        near = [local.pieces[index] for index in local_indices]
        far = [remote.pieces[index] for index in remote_indices]
        if not near or [size for _, size in near] != [size for _, size in far]:
            raise NixlError("NIXL_ERR_INVALID_PARAM")
        targets, sources = (near, far) if operation == "READ" else (far, near)
        return _Transfer(remote.agent, targets, sources, notif_msg)

    def transfer(self, handle: _Transfer) -> str:
        exchange = self._fabric.post()
        # Each on a stream that nothing else can name: a network card keeps no order with kernels.
        stream = next(self._fabric.streams)
        (targets, sizes), (sources, _) = (
            zip(*p, strict=True) for p in (handle.targets, handle.sources)
        )
        try:
            self._simulation.copy(sources, targets, sizes, stream, direction="load")
            self._fabric.network.spoil(targets, stream)
        except DeviceError:  # as on a network, midway, and it shows when the state is asked for
            if "load" in self._simulation.scheduler.holds:  # or at once, while others still wait
                return "PROC"
            half = len(sizes) // 2
            self._simulation.copy(
                sources[:half], targets[:half], sizes[:half], stream, False, "load"
            )
            handle.has_failed = True
        handle.done = self._simulation.record(stream)
        if handle.notification and not handle.has_failed:
            self._notify(handle.peer, handle.notification, exchange, handle.done)
        return "PROC"

    def check_xfer_state(self, handle: _Transfer) -> str:
        # NIXL refuses a release only while it says "PROC", and never once it has given an error.
        if handle.done and not self._simulation.query(handle.done):
            return "PROC"
        if handle.has_failed or handle.done is None:
            raise NixlError("NIXL_ERR_BACKEND")
        return "DONE"

    def get_xfer_telemetry(self, handle: _Transfer) -> Any:
        total = sum(size for _, size in handle.targets)
        return SimpleNamespace(
            xferDuration=1, postDuration=1, totalBytes=total, descCount=len(handle.targets)
        )

    def _notify(self, agent: str, message: bytes, exchange: Exchange, after: Mark | None) -> None:
        if not exchange.has_failed:
            notification = _Notification(self._name, message, exchange, after)
            self._fabric.agents[agent]._inbox.append(notification)

    def send_notif(self, agent: str, notif_msg: bytes) -> None:
        self._notify(agent, notif_msg, self._fabric.post(), None)

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        """A late one holds up those that its sender has sent since."""
        arrived, held_up = defaultdict(list), set()
        for entry in list(self._inbox):
            if entry.sender in held_up or not self._fabric.network.has_arrived(entry.exchange):
                held_up.add(entry.sender)
            elif entry.after is None or self._simulation.query(entry.after):
                self._inbox.remove(entry)
                arrived[entry.sender].append(entry.message)
        return dict(arrived)
