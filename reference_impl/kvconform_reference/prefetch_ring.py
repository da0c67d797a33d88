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
        self.filled = [self.accelerator.Event() for _ in self.modules]
        self.buffers: dict[Any, torch.Tensor] = {}
        self.copies = [self.offload(index) for index in range(len(self.modules))]
        for index, module in enumerate(self.modules):
            module.register_forward_pre_hook(functools.partial(self.before_forward, index))
            module.register_forward_hook(functools.partial(self.after_forward, index))
        for index in range(min(self.step, len(self.modules))):
            self.refill(index)

    def offload(self, index: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Point a module's parameters at its slot. Returns each buffer with its host copy."""
        copies = []
        for name, parameter in self.modules[index].named_parameters():
            key = (index % self.step, name, parameter.shape, parameter.dtype)
            if key not in self.buffers:
                self.buffers[key] = torch.empty_like(parameter.data)
            copies.append((self.buffers[key], parameter.data.cpu().pin_memory()))
            parameter.data = self.buffers[key]
        return copies

    def successor(self, index: int) -> int:
        """The next module to use this one's slot.

        Not `(index + step) % count`: unless the step divides the count, that wraps round to a
        module of another slot, whose weights are still needed.
        """
        return index + self.step if index + self.step < len(self.modules) else index % self.step

    def before_forward(self, index: int, *call: Any) -> None:
        self.accelerator.current_stream().wait_event(self.filled[index])

    def after_forward(self, index: int, *call: Any) -> None:
        if self.successor(index) != index:  # a module with a slot to itself stays there
            self.refill(self.successor(index))

    def refill(self, index: int) -> None:
        self.wait_for_last_reader()
        with self.accelerator.stream(self.copy_stream):
            for buffer, weights in self.copies[index]:
                buffer.copy_(weights, non_blocking=True)
        self.filled[index].record(self.copy_stream)

    def wait_for_last_reader(self) -> None:
        self.copy_stream.wait_stream(self.accelerator.current_stream())
