"""Drives a prefetch ring over modules that check the weights they compute from."""

from collections.abc import Callable

import torch

from kvconform import trace
from kvconform.cases.actions import Forward
from kvconform.core.setups import MAX_MODULES, RingSetup
from kvconform.harness.drivers.driver import Driver
from kvconform.protocols import Bench, Mismatch, Subject

# As many as leave every value exact in a float32.
_BASES = (1 << 24) // MAX_MODULES - 1


class FingerprintModule(torch.nn.Module):
    """Each element of its parameters holds the module's number, plus a base."""

    def __init__(self, number: int, rows: int, bench: Bench) -> None:
        super().__init__()
        self._number, self._bench = number, bench
        self._base = 1 + bench.model.nonce % _BASES * MAX_MODULES
        self._expected: dict[str, bytes] = {}
        for name, shape in (("weight", (rows, 2)), ("bias", (2,))):
            values = torch.full(shape, float(self._base + number))
            self._expected[name] = values.numpy().tobytes()
            on_device = values.to(bench.device.torch_device)
            self.register_parameter(name, torch.nn.Parameter(on_device, requires_grad=False))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self._bench.trace.emit(trace.WeightsUsed(self._number))
        parameters = {name: self.get_parameter(name) for name in self._expected}
        for name, parameter in parameters.items():
            if parameter.device != hidden_states.device or parameter.nbytes != len(
                self._expected[name]
            ):
                description = f"module {self._number} ran without its {name} on the device"
                self._bench.trace.emit(trace.WrongWeights(description, None))
                return hidden_states
            self._bench.device.expose(parameter)
        runs = [(p.data_ptr(), self._expected[name]) for name, p in parameters.items()]
        self._bench.device.compare(f"the forward of module {self._number}", runs, self._report)
        return hidden_states

    def _report(self, mismatch: Mismatch) -> None:
        number = memoryview(mismatch.found).cast("f")[0] - self._base
        whose = f"module {number:.0f}'s" if number in range(MAX_MODULES) else "unloaded"
        description = f"module {self._number} computed from {whose} weights"
        self._bench.trace.emit(trace.WrongWeights(description, mismatch.last_writer))


class RingDriver(Driver):
    def __init__(
        self, subject: Subject, bench: Bench, checkpoint: Callable[[], None], setup: RingSetup
    ) -> None:
        super().__init__(subject, bench, checkpoint)
        assert subject.ring
        modules: list[torch.nn.Module] = [
            FingerprintModule(n, 1 + n % setup.shapes, bench) for n in range(setup.modules)
        ]
        self._input = torch.zeros(1, device=bench.device.torch_device)
        self._layers = subject.ring(setup, modules, bench)
        bench.trace.subscribe(self)

    def on_executed(self, event: trace.Executed) -> None:
        self.stats["loads"] += 1

    def forward(self, action: Forward) -> None:
        for _ in range(action.times):
            self.stats["steps"] += 1
            # No hold can make a refill overtake a module in the middle of a pass. A slow host
            # does, so where only wrong bytes tell, every other pass is run by one.
            is_slow = not self.bench.detects_races and self.stats["steps"] % 2
            states = self._input
            for layer in self._layers:
                states = layer(states)
                if is_slow:
                    self.bench.device.settle(0)
            self.settle(polled=False)

    def drain(self) -> None:
        self.settle(polled=False)
