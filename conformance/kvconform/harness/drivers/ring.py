"""Drives an offloader of weights, for the `ring` suite."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch

from kvconform import trace
from kvconform.cases.actions import FailForward, Forward, Reload
from kvconform.core.setups import RingSetup
from kvconform.harness.drivers.driver import Driver
from kvconform.model.weights import FingerprintModule, ForwardFailed
from kvconform.protocols import Bench, Ring, SimulatedSession, Subject


class RingDriver(Driver):
    def __init__(
        self, subject: Subject, bench: Bench, checkpoint: Callable[[], None], setup: RingSetup
    ) -> None:
        super().__init__(subject, bench, checkpoint)
        assert subject.ring
        self.setup = setup
        self._modules = [FingerprintModule(n, setup, bench) for n in range(setup.modules)]
        self._input = torch.zeros(1, device=bench.device.torch_device)
        self._ring = cast(Ring, subject.ring(setup, list(self._modules), bench))
        bench.trace.subscribe(self)

    def on_executed(self, event: trace.Executed) -> None:
        self.stats["loads"] += 1

    def _run_a_pass(self) -> None:
        # No hold can make a refill overtake a module in the middle of a pass. A slow host does, so
        # where only wrong bytes tell, every other pass is run by one.
        is_slow = not self.bench.detects_races and self.stats["steps"] % 2
        states = self._input
        for layer in self._ring:
            states = layer(states)
            if is_slow:
                self.bench.device.settle(0)

    @cached_property
    def _replay_the_graph(self) -> Callable[[], None]:
        """As vLLM captures it, after one pass that warms up."""

        def captured_pass() -> None:
            self._run_a_pass()
            self._ring.after_the_captured_pass()

        self._run_a_pass()
        self._ring.before_a_graph()
        return cast(SimulatedSession, self.bench.device).capture(captured_pass)

    def forward(self, action: Forward) -> None:
        for _ in range(action.times):
            self.stats["steps"] += 1
            if action.graph:
                replay = self._replay_the_graph
                self._ring.before_a_graph()
                replay()
            else:
                self._run_a_pass()
            self.settle(polled=False)

    def fail_forward(self, action: FailForward) -> None:
        self._modules[action.nth - 1].will_raise = True
        with contextlib.suppress(ForwardFailed):
            self._run_a_pass()
        self.settle(polled=False)

    def reload(self, action: Reload) -> None:
        torch.get_device_module(self._input.device).synchronize()
        self.bench.device.observe()
        for module in self._modules:
            for name, values in module.next_weights().items():
                self._ring.load_weights(module, name, values)

    def drain(self) -> None:
        self.settle(polled=False)
