"""Starts the devices `sim` and `sim-npu`. Nothing may have imported torch before."""

import os

from kvconform.protocols import Device


def _hide_real_accelerators() -> None:
    # With a GPU in sight, vLLM would load its kernels, and run them on the CPU's memory.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # `import torch` would load torch_npu, which takes the name `npu` for itself.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


def sim() -> Device:
    _hide_real_accelerators()
    from kvconform.sim.device import SimDevice

    return SimDevice()


def sim_npu() -> Device:
    _hide_real_accelerators()
    from kvconform.sim.device import SimNpuDevice

    return SimNpuDevice()
