"""Keeps modules' weights in pinned host memory and streams them through a ring of device slots."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class PrefetchRing:
    """Offloads the last `num_in_group` of every `group_size` modules, which must run in order.

    Offloaded module `i` always uses slot `i % prefetch_step`.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        prefetch_step: int,
        group_size: int = 1,
        num_in_group: int = 1,
    ) -> None:
        self.step = prefetch_step
        skipped = group_size - num_in_group
        self.modules = [m for i, m in enumerate(modules) if i % group_size >= skipped]
        device = next(modules[0].parameters()).device
        self.accelerator = torch.get_device_module(device)
        self.copy_stream = self.accelerator.Stream()
        self.refills: dict[int, Any] = {}
        """For each module whose refill the compute stream has yet to wait for, its event."""
        self.buffers: dict[Any, torch.Tensor] = {}
        self.copies = [self.offload(index) for index in range(len(self.modules))]
        for index, module in enumerate(self.modules):
            module.register_forward_pre_hook(functools.partial(self.before_forward, index))
            module.register_forward_hook(functools.partial(self.after_forward, index))
        for module in modules:
            module.register_forward_hook(self.after_any_module, always_call=True)
        self.start_over()

    def start_over(self) -> None:
        for index in range(min(self.step, len(self.modules))):
            self.refill(index)

    def after_any_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if output is None:  # it has raised, so the next pass begins at the first module
            self.start_over()

    def offload(self, index: int) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Point a module's parameters at its slot. Returns each buffer with its host copy."""
        copies = {}
        for name, parameter in self.modules[index].named_parameters():
            key = (index % self.step, name, parameter.shape, parameter.dtype)
            if key not in self.buffers:
                self.buffers[key] = torch.empty_like(parameter.data)
            copies[name] = self.buffers[key], parameter.data.cpu().pin_memory()
            parameter.data = self.buffers[key]
        return copies

    def successor(self, index: int) -> int:
        """The next module to use this one's slot.

        Not `(index + step) % count`: unless the step divides the count, that wraps round to a
        module of another slot, whose weights are still needed.
        """
        return index + self.step if index + self.step < len(self.modules) else index % self.step

    def before_forward(self, index: int, *call: Any) -> None:
        if refilled := self.refills.pop(index, None):
            self.accelerator.current_stream().wait_event(refilled)

    def after_forward(self, index: int, *call: Any) -> None:
        if self.successor(index) != index:  # a module with a slot to itself stays there
            self.refill(self.successor(index))

    def refill(self, index: int) -> None:
        self.wait_for_last_reader()
        with self.accelerator.stream(self.copy_stream):
            for buffer, weights in self.copies[index].values():
                buffer.copy_(weights, non_blocking=True)
        self.refills[index] = self.copy_stream.record_event()

    def wait_for_last_reader(self) -> None:
        self.copy_stream.wait_stream(self.accelerator.current_stream())

    def join(self) -> None:
        """For CUDA graphs. A capture may neither wait for work outside it nor leave any running,
        and a replay waits only for its own stream. Call this before each, and as a capture ends."""
        while self.refills:
            self.accelerator.current_stream().wait_event(self.refills.popitem()[1])

    def load_weights(self, module: nn.Module, name: str, values: torch.Tensor) -> None:
        """Only while the device is idle."""
        if module not in self.modules:
            module.get_parameter(name).data.copy_(values)
            return
        index = self.modules.index(module)
        self.copies[index][name][1].copy_(values)
        if index < self.step:  # its slot has been refilled for the next pass already
            self.refill(index)
            self.copy_stream.synchronize()
