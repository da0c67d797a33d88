"""The devices `cuda` and `npu`, unchanged, with the simulator's faces in the place of a driver.

The simulator's own trace goes nowhere, so only gates and wrong bytes can show a fault.
"""

import torch

from kvconform.sim.device import SimDevice, SimNpuDevice
from kvconform.trace import Trace
from kvconform_adapters.devices import accelerators, gates


class Rehearsal:
    detects_races = False

    def __init__(self, simulator, accelerator):
        self._simulator = simulator()
        self._beneath = self._simulator.session(Trace(), ())
        with self._beneath.running():
            self._device = accelerator()
            self._description = self._device.describe() | {"kind": "simulator"}
        self._running = None

    def describe(self):
        return self._description

    def session(self, trace, schedule):
        # The last example's simulation ends only now: timings run after a session has closed.
        if self._running:
            self._running.__exit__(None, None, None)
        self._beneath.close()
        self._beneath = self._simulator.session(Trace(), ())
        self._running = self._beneath.running()
        self._running.__enter__()
        return self._device.session(trace, schedule)


def cuda():
    return Rehearsal(SimDevice, accelerators.CudaDevice)


def npu():
    return Rehearsal(SimNpuDevice, accelerators.NpuDevice)


def leaky_gates():
    gates.close_cuda_gate = lambda stream, address: lambda: None
    return cuda()


def untraced_copies():
    device = cuda()
    del torch.Tensor.copy_
    return device
