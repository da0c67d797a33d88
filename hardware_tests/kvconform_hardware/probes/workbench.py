"""What a probe works with."""

import contextlib
import ctypes
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvconform.harness.interpreter import Interpreter
from kvconform.protocols import DeviceSession
from kvconform.sim.device import SimSession
from kvconform.sim.simulation import local
from kvconform.trace import Inconclusive, Trace

_PAUSE_SECONDS = 0.02

raw_copy = torch.ops.aten.copy_
"""Past the hook of a real device, which would add waits of its own to the driver's."""


class NotAsked(Exception):
    """This kind of device does not have what the probe is about."""


def first_byte(tensor: torch.Tensor) -> int:
    """Of host memory, as it is now."""
    return ctypes.string_at(tensor.data_ptr(), 1)[0]


def overwrite(tensor: torch.Tensor, value: int) -> None:
    ctypes.memset(tensor.untyped_storage().data_ptr(), value, tensor.untyped_storage().nbytes())


class Workbench:
    """A device byte, a pinned byte and a side stream."""

    def __init__(self, session: DeviceSession) -> None:
        self.session = session
        self.device = session.torch_device
        self.module = torch.get_device_module(self.device)
        self.on_device = self.device_bytes()
        self.on_host = torch.zeros(1, dtype=torch.uint8, pin_memory=True)
        self.side = self.module.Stream()
        self.seen = ""
        """What the device did, where the simulator allows for more than one thing."""

    def require_nvidia(self) -> None:
        if self.device.type != "cuda" or torch.version.hip:
            raise NotAsked("it is about NVIDIA's GPUs")

    def device_bytes(self, count: int = 1) -> torch.Tensor:
        tensor = torch.zeros(count, dtype=torch.uint8, device=self.device)
        self.session.expose(tensor)
        self.module.synchronize()
        return tensor

    def compute(self, value: int) -> None:
        self.session.write("compute", [(self.on_device.data_ptr(), bytes([value]))])

    def held_compute(self, value: int = 1) -> Any:
        """Returns an event after it, which is shown to be pending."""
        self.session.hold("compute")
        self.compute(value)
        computed = self.module.current_stream().record_event()
        self.pause()
        if computed.query():
            raise RuntimeError("the compute stream was not held")
        return computed

    def waits_for_compute(self, call: Callable[[], object]) -> bool:
        """Whether `call` returns only after the held compute before it. The hold yields to it."""
        computed = self.held_compute()
        call()
        return bool(computed.query())

    def store(self) -> Any:
        """Copy to the host on the side stream, and return an event after that."""
        with self.module.stream(self.side):
            self.on_host.copy_(self.on_device, non_blocking=True)
        return self.side.record_event()

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """In a CUDA graph. Returns what replays it."""
        self.require_nvidia()
        if isinstance(self.session, SimSession):
            return self.session.capture(launch)
        if local.simulation:
            raise NotAsked("the simulator has no torch.cuda.CUDAGraph to rehearse with")
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        launch()
        graph.capture_end()
        return graph.replay

    def pause(self) -> None:
        self.session.settle(_PAUSE_SECONDS)

    def finish(self) -> None:
        self.module.synchronize()

    @property
    def stored(self) -> int:
        return first_byte(self.on_host)


@contextlib.contextmanager
def workbench(interpreter: Interpreter, schedule: tuple[int, ...] = ()) -> Iterator[Workbench]:
    trace, lost = Trace(), list[Inconclusive]()
    trace.listen(Inconclusive, lost.append)
    session = interpreter.device.session(trace, schedule)
    with contextlib.closing(session), session.running():
        yield Workbench(session)
    if lost:
        raise RuntimeError(lost[0].reason)


def run(interpreter: Interpreter, name: str) -> dict[str, Any]:
    """`name` is `module:function` within this package."""
    probe = pkgutil.resolve_name(f"{__package__}.{name}")
    try:
        with workbench(interpreter) as bench:
            return {"holds": bool(probe(bench)), "seen": bench.seen}
    except NotAsked as reason:
        return {"skipped": str(reason)}
