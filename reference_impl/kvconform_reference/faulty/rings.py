from typing import Any

import torch
from torch import nn

from kvconform_reference.prefetch_ring import PrefetchRing


class WrappingRing(PrefetchRing):
    """Buffers go by `index % step`, but refills by `(index + step) % count`."""

    def successor(self, index: int) -> int:
        return (index + self.step) % len(self.modules)


class RingWithoutWait(PrefetchRing):
    """Computes without waiting for the weights to arrive."""

    def before_forward(self, index: int, *call: Any) -> None:
        if self.accelerator.is_current_stream_capturing():
            super().before_forward(index)


class EarlyRefill(PrefetchRing):
    """Refills a slot without waiting for its last reader."""

    def wait_for_last_reader(self) -> None:
        pass


class OutOfStepAfterAnError(PrefetchRing):
    """Takes it that every pass runs to its end."""

    def after_any_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        pass


class ReloadsOnlyTheSlot(PrefetchRing):
    """Writes new weights where the parameter points, which the next refill undoes."""

    def load_weights(self, module: nn.Module, name: str, values: torch.Tensor) -> None:
        module.get_parameter(name).data.copy_(values)


class ReplaysWithoutJoin(PrefetchRing):
    """Lets a graph's replay overtake the refills of the pass before it."""

    def join(self) -> None:
        if self.accelerator.is_current_stream_capturing():
            super().join()
        self.refills.clear()
