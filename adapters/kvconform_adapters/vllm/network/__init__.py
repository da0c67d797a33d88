"""The embedded network, which every stand-in uses, so that any exchange on it can fail."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvconform.protocols import Bench, Mishap
from kvconform.sim.device import SimSession
from kvconform.sim.simulation import active

_TIMEOUT_SECONDS = 5
"""After which a library gives up on a call whose request or answer was lost."""


class Exchange(NamedTuple):
    """What becomes of one message, or of one call with its answer."""

    mishap: Mishap | None = None
    arrives_at: float = 0
    is_within_a_host: bool = False

    @property
    def has_failed(self) -> bool:
        return self.mishap in ("refused", "lost")


class Network:
    def __init__(self, bench: Bench) -> None:
        self.faults, self._scheduler = bench.network, active().scheduler
        self.faults.is_modelled = True
        self._late_arrivals: list[float] = []
        self._went_down_at = math.inf

    @staticmethod
    def of(bench: Bench, user: str) -> "Network":
        if not isinstance(bench.device, SimSession):
            raise bench.device.refuse(f"{user} on a real device")
        if "network" not in bench.kept:
            bench.kept["network"] = Network(bench)
        network: Network = bench.kept["network"]
        return network

    def exchange(self, is_within_a_host: bool = False) -> Exchange:
        """Between two processes of one host, a message can only be late."""
        faults, mishap = self.faults, self.faults.mishap
        if mishap == "late" or (mishap and not is_within_a_host):
            faults.exchanges_to_spare -= 1
            if faults.exchanges_to_spare < 0:
                faults.mishap = None
                delay = faults.delay_seconds if mishap == "late" else 0
                self._late_arrivals.append(self._scheduler.now + delay)
                return Exchange(mishap, self._late_arrivals[-1], is_within_a_host)
        return Exchange(is_within_a_host=is_within_a_host)

    def has_arrived(self, exchange: Exchange) -> bool:
        """As over TCP, a message that is sent while the network is down arrives afterwards."""
        can_pass = self.faults.is_up or exchange.is_within_a_host
        return can_pass and self._scheduler.now >= exchange.arrives_at

    @property
    def seconds_down(self) -> float:
        now = self._scheduler.now
        self._went_down_at = math.inf if self.faults.is_up else min(self._went_down_at, now)
        return max(0, now - self._went_down_at)

    def call(self) -> bool:
        """Blocks as a library's remote call does, and says whether that succeeded."""
        active().note_blocking("a remote call")
        if not self.faults.is_up:
            return False
        exchange = self.exchange()
        if exchange.mishap == "lost":
            self._scheduler.sleep(_TIMEOUT_SECONDS)
        elif exchange.mishap == "late":
            self._scheduler.sleep(exchange.arrives_at - self._scheduler.now)
        return not exchange.has_failed

    def wait(self, is_ready: Callable[[], bool], seconds: float | None) -> bool:
        """Blocks until `is_ready()`, which the arrival of a late message may bring about."""
        scheduler, late = self._scheduler, self._late_arrivals
        if seconds != 0:
            active().note_blocking("a socket")
        deadline = math.inf if seconds is None else scheduler.now + seconds

        def block_until_the_next_arrival() -> bool:
            count, until = len(late), min([deadline, *(t for t in late if t > scheduler.now)])
            timeout = None if until == math.inf else until - scheduler.now
            scheduler.block(lambda: is_ready() or len(late) > count, timeout)
            return until < deadline or len(late) > count

        while block_until_the_next_arrival() and not is_ready():
            pass
        return is_ready()

    def spoil(self, targets: Sequence[int], stream: int) -> None:
        """If the case asks for it, flips a bit of the transfer that was just queued on `stream`."""
        if self.faults.corrupts_next_transfer:
            self.faults.corrupts_next_transfer = False
            active().flip_a_bit(targets[0], stream)
