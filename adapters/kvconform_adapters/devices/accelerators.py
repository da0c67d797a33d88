"""The devices `cuda` and `npu`."""

import contextlib
import ctypes
import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from kvconform.core.errors import UsageError
from kvconform.trace import Trace
from kvconform_adapters.devices import gates, hooks
from kvconform_adapters.devices.memory import PinnedArena
from kvconform_adapters.devices.session import HardwareSession, Rig

# torch hands out the streams of each priority in turn, from a pool of 32.
_RARE_PRIORITY = -1
_NON_BLOCKING = 1


class Accelerator:
    detects_races = False
    device_type: ClassVar[str]
    launch_blocking: ClassVar[str]
    environment: ClassVar[dict[str, str]]
    """What gates need of the runtime. It overrides whatever has been exported."""
    driver_version_file: ClassVar[str]
    why_gates_leak: ClassVar[str] = ""

    def __init__(self) -> None:
        if os.environ.get(self.launch_blocking, "0") != "0":
            raise UsageError(f"unset {self.launch_blocking}: it hides every race between streams")
        os.environ.update(self.environment)
        self._module = self._device_module()
        if self._module is None or not self._module.is_available():
            raise UsageError(
                f"there is no {self.device_type} device: torch {torch.__version__} finds none"
            )
        device = torch.device(self.device_type, 0)
        # Making the context loads every kernel. That has to count as start-up: within a case,
        # the watchdog would take it for a hang of the subject.
        torch.zeros(1, device=device)
        self._module.synchronize()
        self._arena = PinnedArena()
        self._rig = Rig(
            device, self._own_stream(), self._arena, self._close_gate, self.why_gates_leak
        )
        hooks.install(self._module)

    def _device_module(self) -> Any:
        return getattr(torch, self.device_type, None)

    def _own_stream(self) -> Any:
        """One that the subject cannot be given too."""
        return self._module.Stream(priority=_RARE_PRIORITY)

    def _close_gate(self, stream: Any) -> gates.Opener:
        raise NotImplementedError

    def describe(self) -> dict[str, str]:
        path = Path(self.driver_version_file)
        driver = re.search(r"\d+(\.\w+)+", path.read_text()) if path.exists() else None
        return {
            "kind": "hardware",
            "name": self._module.get_device_name(0),
            "driver": driver[0] if driver else "unknown",
            "torch": torch.__version__,
        }

    def session(self, trace: Trace, schedule: Sequence[int]) -> HardwareSession:
        """A real device has no scheduling points, and a schedule is only a hint."""
        hooks.wrap_native_copies()
        return HardwareSession(self._rig, trace)


class CudaDevice(Accelerator):
    """Also AMD's GPUs, which torch calls `cuda`."""

    device_type = "cuda"
    launch_blocking = "CUDA_LAUNCH_BLOCKING"
    environment: ClassVar[dict[str, str]] = {
        # Loading a kernel on first use waits for the whole device, gated streams included.
        "CUDA_MODULE_LOADING": "EAGER",
        # Streams that share a hardware queue stall behind each other's gates. 32 is the most.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "32",
    }
    driver_version_file = (
        "/sys/module/amdgpu/version" if torch.version.hip else "/proc/driver/nvidia/version"
    )

    def _own_stream(self) -> Any:
        if torch.version.hip:
            return super()._own_stream()
        handle = ctypes.c_void_p()
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(
            ctypes.byref(handle), _NON_BLOCKING
        ):
            raise UsageError(f"the CUDA driver cannot create a stream (error {status})")
        return self._module.ExternalStream(handle.value)

    def _close_gate(self, stream: Any) -> gates.Opener:
        return gates.close_cuda_gate(stream, self._arena.take(4).data_ptr())


class NpuDevice(Accelerator):
    device_type = "npu"
    launch_blocking = "ASCEND_LAUNCH_BLOCKING"
    # All streams share one task queue on the host. Once a launch blocks there, the record that
    # opens the gate could never get past it.
    environment: ClassVar[dict[str, str]] = {"TASK_QUEUE_ENABLE": "0"}
    driver_version_file = "/usr/local/Ascend/driver/version.info"
    why_gates_leak = "; gates need a CANN that has aclrtValueWait"

    def __init__(self) -> None:
        super().__init__()
        self._idle_stream = self._own_stream()

    def _device_module(self) -> Any:
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # adds `torch.npu`
        return super()._device_module()

    def _close_gate(self, stream: Any) -> gates.Opener:
        return gates.close_npu_gate(stream, self._idle_stream)
