"""The devices `cuda` and `npu`."""

import contextlib
import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from kvconform.errors import UsageError
from kvconform.trace import Trace
from kvconform_adapters.devices import gates, hooks
from kvconform_adapters.devices.session import HardwareSession


class Accelerator:
    detects_races = False
    device_type: ClassVar[str]
    launch_blocking: ClassVar[str]
    driver_version_file: ClassVar[str]

    def __init__(self) -> None:
        if os.environ.get(self.launch_blocking, "0") != "0":
            raise UsageError(f"unset {self.launch_blocking}: it hides every race between streams")
        self._prepare()
        self._module: Any = getattr(torch, self.device_type, None)
        if self._module is None or not self._module.is_available():
            raise UsageError(
                f"there is no {self.device_type} device: torch {torch.__version__} finds none"
            )
        hooks.install(self._module)

    def _prepare(self) -> None:
        raise NotImplementedError

    def _close_gate(self, session: HardwareSession, stream: Any) -> gates.Opener:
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
        return HardwareSession(torch.device(self.device_type, 0), trace, self._close_gate)


class CudaDevice(Accelerator):
    """Also AMD's GPUs, which torch calls `cuda`."""

    device_type = "cuda"
    launch_blocking = "CUDA_LAUNCH_BLOCKING"
    driver_version_file = (
        "/sys/module/amdgpu/version" if torch.version.hip else "/proc/driver/nvidia/version"
    )

    def _prepare(self) -> None:
        # Loading a kernel on first use waits for the whole device, gated streams included.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
        # Streams that share a hardware queue stall behind each other's gates. 32 is the most.
        for queues in ("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"):
            os.environ.setdefault(queues, "32")

    def _close_gate(self, session: HardwareSession, stream: Any) -> gates.Opener:
        try:
            return gates.close_cuda_gate(stream, session.memory.pinned(4).data_ptr())
        except OSError as error:
            raise session.give_up(f"this device cannot hold a stream: {error}") from None


class NpuDevice(Accelerator):
    device_type = "npu"
    launch_blocking = "ASCEND_LAUNCH_BLOCKING"
    driver_version_file = "/usr/local/Ascend/driver/version.info"

    def _prepare(self) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # adds `torch.npu`

    def _close_gate(self, session: HardwareSession, stream: Any) -> gates.Opener:
        return gates.close_npu_gate(stream, session.idle_stream)
