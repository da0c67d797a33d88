"""The devices `sim` and `sim-npu`."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from math import inf

import torch

from kvconform.protocols import Mismatch, Run
from kvconform.sim import (
    cuda,
    dynamo,
    files,
    graphs,
    methods,
    npu,
    pointers,
    sockets,
    storages,
    switches,
    tensors,
    threads,
)
from kvconform.sim.allocator import CachingAllocator
from kvconform.sim.memory import MEMORY
from kvconform.sim.modes import intercepting
from kvconform.sim.simulation import Simulation
from kvconform.sim.streams import StreamQueue
from kvconform.sim.triton import package
from kvconform.trace import LiveThread, Role, Span, Trace


def _spans(runs: Sequence[Run]) -> list[Span]:
    return [(address, address + len(data)) for address, data in runs]


class SimSession:
    """Implements `DeviceSession`."""

    def __init__(self, trace: Trace, schedule: Sequence[int]) -> None:
        self.torch_device = tensors.DEVICE
        self._simulation = Simulation(trace, schedule)
        self._scheduler = self._simulation.scheduler
        self._patches = contextlib.ExitStack()
        self.io = self._simulation.io

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        simulation = self._simulation
        traced = switches.on_the_engines_thread(simulation)
        with threads.simulated_by(simulation), intercepting(), traced:
            yield

    def switch_threads(self, counts: Sequence[int]) -> None:
        self._simulation.switches = switches.Switches(self._simulation, counts)

    def refuse(self, call: str) -> Exception:
        return self._simulation.refuse(call)

    def _kernel(
        self, label: str, run: Callable[[], None], reads: list[Span], writes: list[Span]
    ) -> None:
        self._scheduler.point()
        self._simulation.launch(label, run, lambda: (reads, writes), site=None)

    def write(self, label: str, runs: Sequence[Run]) -> None:
        def run() -> None:
            for address, data in runs:
                MEMORY[address : address + len(data)] = data

        self._kernel(label, run, [], _spans(runs))

    def compare(self, label: str, runs: Sequence[Run], report: Callable[[Mismatch], None]) -> None:
        def run() -> None:
            for index, (address, expected) in enumerate(runs):
                found = MEMORY[address : address + len(expected)].tobytes()
                if found != expected:
                    offset = next(i for i, byte in enumerate(found) if byte != expected[i])
                    writer = self._simulation.detector.last_writer(address + offset)
                    return report(Mismatch(index, found, writer))
            return None

        self._kernel(label, run, _spans(runs), [])
        self._use_free_memory()

    def _use_free_memory(self) -> None:
        """Whatever is free in the compute stream's pool may hold the model's activations."""
        simulation = self._simulation
        if not (free := simulation.allocator.take_free(simulation.pool())):
            return
        spans = [(a.alias.data_ptr(), a.alias.data_ptr() + a.alias.nbytes()) for a in free]

        def run() -> None:
            for start, end in spans:
                MEMORY[start:end] = b"\xfe" * (end - start)

        simulation.launch("the model's activations", run, lambda: ((), spans), site=None)

    def move(self, label: str, pairs: Sequence[tuple[int, int]], size: int) -> None:
        def run() -> None:
            for origin, target in pairs:
                MEMORY[target : target + size] = MEMORY[origin : origin + size]

        reads = [(origin, origin + size) for origin, _ in pairs]
        self._kernel(label, run, reads, [(target, target + size) for _, target in pairs])

    def expose(self, tensor: torch.Tensor) -> None:
        """Every address can be reached as it is."""

    def observe(self) -> None:
        """Each operation is reported as it runs."""

    def peek(self, address: int, size: int) -> bytes:
        return MEMORY[address : address + size].tobytes()

    def hold(self, role: Role) -> None:
        self._scheduler.holds[role] = False
        if role == "file":
            self._patches.enter_context(files.stopping_writers())

    def release(self, role: Role) -> bool:
        if role == "file":
            self._patches.close()
        return self._scheduler.holds.pop(role)

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        return graphs.capture(self._simulation, launch)

    def held_streams(self, role: Role) -> list[StreamQueue]:
        held = [s for s in self._scheduler.streams if s.ready() and role in s.roles()]
        return sorted(held, key=lambda s: mark.recorded_at if (mark := s.next_record()) else inf)

    def fail_next_load(self, armed: bool) -> bool:
        was_armed, self._simulation.load_fault_armed = self._simulation.load_fault_armed, armed
        return was_armed

    def settle(self, seconds: float) -> None:
        self._scheduler.settle(seconds)

    def live_threads(self) -> list[LiveThread]:
        own = (task for task in self._scheduler.background if not task.is_shared)
        return [LiveThread(task.name, task.is_daemon) for task in own]

    def expect_unsimulated_threads(self) -> None:
        self._scheduler.expects_unsimulated_threads = True

    @property
    def used_real_time(self) -> bool:
        return self._scheduler.used_real_time

    def close(self) -> None:
        self._patches.close()
        self._scheduler.close()
        self._simulation.kept.clear()
        self._simulation.allocator = CachingAllocator()


class SimDevice:
    """Patches torch, `threading` and `time` for the rest of the process's life."""

    detects_races = True

    def __init__(self) -> None:
        package.install()
        self._install_shim()
        methods.install()
        storages.install()
        pointers.install()
        threads.install()
        sockets.install()

    def _install_shim(self) -> None:
        dynamo.install()
        cuda.install()
        tensors.install("cuda")

    def describe(self) -> dict[str, str]:
        return {"kind": "simulator", "name": tensors.DEVICE.type, "torch": torch.__version__}

    def session(self, trace: Trace, schedule: Sequence[int]) -> SimSession:
        return SimSession(trace, schedule)


class SimNpuDevice(SimDevice):
    def _install_shim(self) -> None:
        importlib.import_module("torch._dynamo")  # it would probe `torch.npu`
        npu.install()
        tensors.install("npu")
