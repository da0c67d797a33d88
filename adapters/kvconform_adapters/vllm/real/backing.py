"""What differs beneath vLLM's model runner between the simulator and a real GPU."""

from collections.abc import Callable
from typing import Any

import torch

from kvconform.core import source
from kvconform.core.source import Site
from kvconform.sim import modes, tensors
from kvconform.sim.device import SimSession
from kvconform.sim.simulation import active
from kvconform_adapters.devices import memory, runner_launches
from kvconform_adapters.vllm.real.batches import Batches, PlannedOnTheHost, ReadFromTensors
from kvconform_adapters.vllm.worker import Worker

source.look_through(__name__)

NameOperation = Callable[[str, Site], str]


class OnTheSimulator:
    batches: type[Batches] = ReadFromTensors
    call_as = staticmethod(modes.call_as)
    seen_from_the_device = staticmethod(tensors.seen_from_the_device)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return tensors.place(values, "device")

    def note_kv_cache(self, cache: torch.Tensor) -> None:
        storage = cache.untyped_storage()
        active().kv_cache.add(storage.data_ptr(), storage.nbytes())

    def name_operations(self, name: NameOperation) -> None:
        active().name_runners_operation = name


class OnAGpu:
    batches: type[Batches] = PlannedOnTheHost
    call_as = staticmethod(runner_launches.call_as)

    def __init__(self, device: torch.device) -> None:
        from vllm.triton_utils import triton

        self._device = device
        runner_launches.watch_triton(triton)

    def seen_from_the_device(self, pinned: torch.Tensor) -> torch.Tensor:
        """vLLM does this in native code, which a fetched release lacks."""
        return memory.seen_from_the_device(pinned, self._device)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return values.pin_memory().to(self._device, non_blocking=True)

    def note_kv_cache(self, cache: torch.Tensor) -> None:
        """The device runs all of the runner's operations in stream order."""

    def name_operations(self, name: NameOperation) -> None:
        """None of them is traced."""


Backing = OnTheSimulator | OnAGpu


def backing_of(worker: Worker) -> Backing:
    device = worker.bench.device
    return OnTheSimulator() if isinstance(device, SimSession) else OnAGpu(device.torch_device)


class InConnector:
    """A wrapper for each of a connector's hooks, which tells the device that the runner is not at
    work."""

    last_error: Exception | None = None

    def __init__(self, backing: Backing) -> None:
        self._call_as = backing.call_as

    def __call__(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call_as(False, hook, *args, **kwargs)
        except Exception as error:
            self.last_error = error
            raise
