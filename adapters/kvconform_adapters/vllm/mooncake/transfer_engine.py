"""Mooncake's transfer engine, whose transfers are copies on the simulator."""

import itertools
from collections.abc import Sequence
from typing import Any

from kvconform.sim.libraries import unmodelled
from kvconform.sim.memory import AddressRanges
from kvconform.sim.simulation import NETWORK_STREAMS, DeviceError, active
from kvconform_adapters.vllm.network import Network

_OK, _FAILED = 0, -1
_FIRST_PORT = 15000


class Segments:
    """The transfer engines of one example, by the names under which their peers know them."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.engines: dict[str, TransferEngine] = {}
        self.streams = itertools.cycle(NETWORK_STREAMS)


class TransferEngine:
    def __init__(self, segments: Segments) -> None:
        self._simulation, self._segments = active(), segments
        self._registered = AddressRanges()
        self._simulation.loads_come_over_a_network = True

    def __getattr__(self, name: str) -> Any:
        """Callers look for the methods that take arrays, and do without them."""
        if name.startswith("_") or name.endswith("_arrays"):
            raise AttributeError(name)
        return unmodelled(f"Mooncake's TransferEngine.{name}")

    def initialize(self, hostname: str, *settings: str) -> int:
        self._port = _FIRST_PORT + len(self._segments.engines)
        self._segments.engines[f"{hostname}:{self._port}"] = self
        return _OK

    def get_rpc_port(self) -> int:
        return self._port

    def batch_register_memory(self, addresses: Sequence[int], sizes: Sequence[int]) -> int:
        for address, size in zip(addresses, sizes, strict=True):
            self._registered.add(address, size)
        return _OK

    def batch_unregister_memory(self, addresses: Sequence[int]) -> int:
        for address in addresses:
            self._registered.remove(address)
        return _OK

    def _reaches(self, addresses: Sequence[int], sizes: Sequence[int]) -> bool:
        return all(map(self._registered.covers, addresses, sizes))

    def batch_transfer_sync_write(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        reaches = self._connects(peer, local, remote, sizes)
        return self._copy(local, remote, sizes) if reaches else _FAILED

    def batch_transfer_sync_read(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        reaches = self._connects(peer, local, remote, sizes)
        return self._copy(remote, local, sizes) if reaches else _FAILED

    def _connects(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> bool:
        """As over RDMA, both ends must be registered."""
        other = self._segments.engines.get(peer)
        if not (other and len(local) == len(remote) == len(sizes)):
            return False
        is_registered = self._reaches(local, sizes) and other._reaches(remote, sizes)
        return is_registered and self._segments.network.call()

    def _copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> int:
        # On a stream that nothing else can name: a network card keeps no order with kernels.
        simulation, stream, status = self._simulation, next(self._segments.streams), _OK
        try:
            simulation.copy(sources, targets, sizes, stream, direction="load")
            self._segments.network.spoil(targets, stream)
        except DeviceError:  # as on a network, midway
            half, status = len(sizes) // 2, _FAILED
            simulation.copy(sources[:half], targets[:half], sizes[:half], stream, False, "load")
        simulation.synchronize(simulation.record(stream))
        return status
