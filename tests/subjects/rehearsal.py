"""The devices `cuda` and `npu`, unchanged, with the simulator's faces in the place of a driver.

The simulator's own trace goes nowhere, so only gates and wrong bytes can show a fault. Where real
torch is less obliging than the simulator, it is made so here.
"""

import time
from types import SimpleNamespace

from kvconform.sim import start
from kvconform.trace import Trace

_REAL_TIME = SimpleNamespace(**vars(time))


def _tell_the_generic_classes_apart(torch):
    class GenericStream:
        """Has no handle, like `torch.Stream` and what `torch.accelerator` gives."""

        def __init__(self, device=None, *, priority=0):
            pass

    class GenericEvent:
        def __init__(self, device=None, *, enable_timing=False):
            pass

    def init_event(event, enable_timing=False, blocking=False, interprocess=False):
        init(event, enable_timing=enable_timing, interprocess=interprocess)

    init, torch.cuda.Event.__init__ = torch.cuda.Event.__init__, init_event
    torch.Stream, torch.Event = GenericStream, GenericEvent
    torch.accelerator.current_stream = GenericStream


def _time_the_search_really():
    """The simulation beneath lasts between examples too, and its clock hardly moves."""
    from kvconform.search import campaign
    from kvconform.triage import reducer, triage

    for module in (campaign, reducer, triage):
        module.time = _REAL_TIME


class Rehearsal:
    detects_races = False

    def __init__(self, simulator, accelerator):
        import torch

        from kvconform_adapters.devices import accelerators

        self._simulator = simulator
        _tell_the_generic_classes_apart(torch)
        if accelerator == "CudaDevice":  # a fetched release has no copy kernel
            del torch.ops._C_cache_ops.swap_blocks_batch
        self._beneath = simulator.session(Trace(), ())
        with self._beneath.running():
            self._device = getattr(accelerators, accelerator)()
            self._description = self._device.describe() | {"kind": "simulator"}
        self._running = None
        _time_the_search_really()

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
    return Rehearsal(start.sim(), "CudaDevice")


def npu():
    return Rehearsal(start.sim_npu(), "NpuDevice")


def cuda_with_real_threads():
    from real_threads import ThreadedSimulator

    return Rehearsal(ThreadedSimulator(), "CudaDevice")


# Devices with a fault or a quirk.


def _with_gates_that_leak(device):
    from kvconform_adapters.devices import gates

    gates.close_cuda_gate = gates.close_npu_gate = lambda stream, other: lambda: None
    return device


def leaky_gates():
    return _with_gates_that_leak(cuda())


def old_cann():
    return _with_gates_that_leak(npu())


def untraced_copies():
    device = cuda()
    import torch

    del torch.Tensor.copy_
    return device


def unstaged_copies():
    """Reads a pageable or strided source only when the copy runs."""
    device = cuda()
    from kvconform.sim import kernels

    kernels._is_pageable = lambda host, spans: False
    return device


def recycled_memory():
    """Like torch's allocators, it hands out what the last example has left, uncleared."""
    device = cuda()
    from kvconform.sim import kernels
    from kvconform.sim.memory import MEMORY

    earlier = {}

    def recycle(tensor):
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        blocks = earlier.setdefault(size, [])
        # The reference has a host cache for each of two layers.
        if size and len(blocks) >= 2:
            old = blocks[-2].data_ptr()
            MEMORY[start : start + size] = MEMORY[old : old + size]
        blocks.append(storage)
        return tensor

    kernels.poison = recycle
    return device


def slow_context():
    """The first tensor on the device takes as long as loading every kernel."""
    sleep = time.sleep  # before the simulator makes time virtual
    simulator = start.sim()
    from kvconform.sim import modes

    place = modes.place

    def place_slowly(*arguments):
        modes.place = place
        sleep(4)
        return place(*arguments)

    modes.place = place_slowly
    return Rehearsal(simulator, "CudaDevice")
