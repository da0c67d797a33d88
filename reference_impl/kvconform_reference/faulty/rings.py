from typing import Any

from kvconform_reference.prefetch_ring import PrefetchRing


class WrappingRing(PrefetchRing):
    """Buffers go by `index % step`, but refills by `(index + step) % count`."""

    def successor(self, index: int) -> int:
        return (index + self.step) % len(self.modules)


class RingWithoutWait(PrefetchRing):
    """Computes without waiting for the weights to arrive."""

    def before_forward(self, index: int, *call: Any) -> None:
        pass


class EarlyRefill(PrefetchRing):
    """Refills a slot without waiting for its last reader."""

    def wait_for_last_reader(self) -> None:
        pass
