"""Modules that check the weights from which they compute."""

import importlib
from typing import Any

import torch

from kvconform import trace
from kvconform.core.setups import MAX_MODULES, RingSetup
from kvconform.protocols import Bench, Mismatch

_VERSIONS = 4
# As many as leave every value exact in a float32.
_BASES = (1 << 24) // MAX_MODULES // _VERSIONS - 1
_FORMAT_NZ = 29


class ForwardFailed(RuntimeError):
    """The module raises because the case said so."""


class QuantMethod:
    def process_weights_after_loading(self, module: "FingerprintModule") -> None:
        """As in vLLM, the module's parameters must be on the device."""
        weight = module.get_parameter("weight")
        if module.after_loading == "nz":
            cast = importlib.import_module("torch_npu").npu_format_cast
            weight.data = cast(weight.data, _FORMAT_NZ)
        elif module.after_loading == "rewritten":
            for name, values in module.next_weights().items():
                module.get_parameter(name).data = values.to(weight.device)
        elif module.after_loading == "rebound":
            module.weight = torch.nn.Parameter(weight.data.reshape(1, -1).clone(), False)


class FingerprintModule(torch.nn.Module):
    """Each element of its parameters says the module's number, and the version of its weights."""

    def __init__(self, number: int, setup: RingSetup, bench: Bench) -> None:
        super().__init__()
        self.quant_method, self.after_loading = QuantMethod(), setup.after_loading
        self.will_raise = False
        self._number, self._bench, self._version = number, bench, -1
        self._base = 1 + bench.model.nonce % _BASES * MAX_MODULES * _VERSIONS
        self._shapes = {"weight": (1 + number % setup.shapes, 2), "bias": (2,)}
        self._expected = {name: bytearray() for name in self._shapes}
        """Changed in place, since a captured graph keeps them."""
        for name, values in self.next_weights().items():
            on_device = values.to(bench.device.torch_device)
            self.register_parameter(name, torch.nn.Parameter(on_device, requires_grad=False))

    def next_weights(self) -> dict[str, torch.Tensor]:
        """On the host. From now on the module expects these."""
        self._version = (self._version + 1) % _VERSIONS
        value = float(self._base + self._version * MAX_MODULES + self._number)
        weights = {
            name: torch.full(getattr(self, name).shape if hasattr(self, name) else shape, value)
            for name, shape in self._shapes.items()
        }
        for name, values in weights.items():
            self._expected[name][:] = values.numpy().tobytes()
        return weights

    def _what_is_amiss(self, name: str, device: torch.device) -> str | None:
        parameter = getattr(self, name)
        if parameter.device != device or parameter.nbytes != len(self._expected[name]):
            return f"without its {name} on the device"
        if self.after_loading == "nz" and name == "weight":
            is_nz = importlib.import_module("torch_npu").get_npu_format(parameter) == _FORMAT_NZ
            return None if is_nz else "on a weight that has lost its NZ format"
        return None

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.will_raise:
            self.will_raise = False
            raise ForwardFailed("the forward pass failed (a fault injected by kvconform)")
        self._bench.trace.emit(trace.WeightsUsed(self._number))
        for name in self._expected:
            if amiss := self._what_is_amiss(name, hidden_states.device):
                description = f"module {self._number} ran {amiss}"
                self._bench.trace.emit(trace.WrongWeights(description, None))
                return hidden_states
            self._bench.device.expose(getattr(self, name))
        runs: Any = [(getattr(self, n).data_ptr(), data) for n, data in self._expected.items()]
        self._bench.device.compare(f"the forward of module {self._number}", runs, self._report)
        return hidden_states

    def _report(self, mismatch: Mismatch) -> None:
        value, whose = memoryview(mismatch.found).cast("f")[0] - self._base, "unloaded"
        if 0 <= value < MAX_MODULES * _VERSIONS:
            version, number = divmod(int(value), MAX_MODULES)
            whose = f"module {number}'s" + " outdated" * (version != self._version)
        description = f"module {self._number} computed from {whose} weights"
        self._bench.trace.emit(trace.WrongWeights(description, mismatch.last_writer))
