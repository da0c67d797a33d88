"""A NIXL agent whose reads are copies on the simulator, which a case can hold or fail."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import NETWORK_STREAMS, DeviceError, active
from kvconform.sim.streams import Mark

_LOCAL = "NIXL_INIT_AGENT"
Piece = tuple[int, int]
"""An address and a length."""


class Fabric:
    def __init__(self) -> None:
        self.agents: dict[str, Agent] = {}
        self.streams = itertools.cycle(NETWORK_STREAMS)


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
        self._inbox: list[tuple[str, bytes, Mark | None]] = []
        """Each notification with its sender, and the transfer that it waits for."""
        fabric.agents[name] = self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return unmodelled(f"nixl_agent.{name}")

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """All memory can be reached, and handles need no freeing."""

    register_memory = deregister_memory = remove_remote_agent = _nothing
    release_dlist_handle = release_xfer_handle = _nothing

    def get_reg_descs(self, rows: Any, mem_type: str | None = None) -> Any:
        return rows

    get_xfer_descs = get_reg_descs

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        return metadata.decode()

    def check_remote_metadata(self, agent: str) -> bool:
        return agent in self._fabric.agents

    def prep_xfer_dlist(self, agent: str, rows: Any, mem_type: str | None = None) -> _Descriptors:
        return _Descriptors(self._name if agent == _LOCAL else agent, _pieces(rows))

    def make_prepped_xfer(
        self,
        operation: str,
        local: _Descriptors,
        local_indices: Sequence[int],
        remote: _Descriptors,
        remote_indices: Sequence[int],
        notif_msg: bytes = b"",
    ) -> _Transfer:
        if operation != "READ":
            raise self._simulation.refuse(f"a NIXL {operation}")
        targets = [local.pieces[index] for index in local_indices]
        sources = [remote.pieces[index] for index in remote_indices]
        if not targets or [size for _, size in targets] != [size for _, size in sources]:
            raise ValueError("NIXL_ERR_INVALID_PARAM")
        return _Transfer(remote.agent, targets, sources, notif_msg)

    def transfer(self, handle: _Transfer) -> str:
        # Each on a stream that nothing else can name: a network card keeps no order with kernels.
        stream = next(self._fabric.streams)
        (targets, sizes), (sources, _) = (
            zip(*p, strict=True) for p in (handle.targets, handle.sources)
        )
        try:
            self._simulation.copy(sources, targets, sizes, stream, direction="load")
        except DeviceError:
            return "PROC"  # as on a network, the failure shows when the state is asked for
        handle.done = self._simulation.record(stream)
        if handle.notification:
            self._fabric.agents[handle.peer]._inbox.append(
                (self._name, handle.notification, handle.done)
            )
        return "PROC"

    def check_xfer_state(self, handle: _Transfer) -> str:
        if handle.done is None:
            return "ERR"
        return "DONE" if self._simulation.query(handle.done) else "PROC"

    def get_xfer_telemetry(self, handle: _Transfer) -> Any:
        total = sum(size for _, size in handle.targets)
        return SimpleNamespace(
            xferDuration=1, postDuration=1, totalBytes=total, descCount=len(handle.targets)
        )

    def send_notif(self, agent: str, notif_msg: bytes) -> None:
        self._fabric.agents[agent]._inbox.append((self._name, notif_msg, None))

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        arrived = defaultdict(list)
        for entry in list(self._inbox):
            sender, message, after = entry
            if after is None or self._simulation.query(after):
                self._inbox.remove(entry)
                arrived[sender].append(message)
        return dict(arrived)
