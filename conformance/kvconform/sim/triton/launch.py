"""A launch as one operation on the current stream, with its exact footprint."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvconform.core import source
from kvconform.core.errors import Unmodelled, describe
from kvconform.sim.simulation import DeviceError, Simulation, active, local
from kvconform.sim.tensors import for_later
from kvconform.sim.triton import evaluator, interpreter
from kvconform.sim.triton.accesses import Accesses, Bytes, contents_of, put_back, spans_of
from kvconform.trace import Role, Span

Run = Callable[[], Accesses]


def _run(
    simulation: Simulation, function: Any, grid: evaluator.Grid, arguments: Mapping[str, Any]
) -> Accesses:
    """A kernel that a GPU would compile raises nothing but the device's errors."""
    for method in (evaluator.evaluate, interpreter.interpret):
        try:
            return Accesses(simulation, functools.partial(method, function, grid, arguments))
        except DeviceError:
            raise
        except Exception as error:
            cause = describe(error)
        if not interpreter.installed():
            cause += "; with triton installed, its interpreter would be tried"
            break
    raise Unmodelled(f"the Triton kernel {function.__name__} ({cause})")


def _direction(
    simulation: Simulation, reads: Sequence[Span], writes: Sequence[Span]
) -> Role | None:
    is_pinned = simulation.pinned_memory.covers
    if any(is_pinned(start) for start, _ in writes):
        return "store"
    return "load" if any(is_pinned(start) for start, _ in reads) else None


def _likely_direction(simulation: Simulation, run: Run) -> Role | None:
    """Holds and faults need it at the launch, when the kernel's inputs may not have come yet."""
    if simulation.scheduler.holds or simulation.load_fault_armed:
        with contextlib.suppress(DeviceError, Unmodelled):
            accesses = run()
            return _direction(simulation, spans_of(accesses.read), spans_of(accesses.take_back()))
    return None


def _queue(simulation: Simulation, name: str, run: Run, direction: Role | None) -> None:
    written: Bytes = []
    operation = None

    def footprint() -> tuple[list[Span], list[Span]]:
        try:
            accesses = run()
        except Unmodelled as unmodelled:
            simulation.refuse(str(unmodelled))
            return [], []
        written[:] = accesses.take_back()
        reads, writes = spans_of(accesses.read), spans_of(written)
        # A connector may copy by a kernel or by the driver, and its faults stay the same ones.
        if operation and operation.site and (way := _direction(simulation, reads, writes)):
            operation.label = f"a {way} copy"
        return reads, writes

    simulation.point()
    operation = simulation.launch(
        name, lambda: put_back(written), footprint, site=source.caller(), direction=direction
    )


def _for_the_runner(simulation: Simulation, name: str, run: Run) -> None:
    """What it does to the runner's own buffers happens at once. What it does to the KV cache is
    queued, and computed from those buffers as they are now."""
    try:
        accesses = run()
    except Unmodelled as unmodelled:
        raise simulation.refuse(str(unmodelled)) from None
    in_cache = simulation.kv_cache.covers
    if not simulation.kv_cache.covers_any(dict(accesses.read + accesses.overwritten)):
        return
    put_back([entry for entry in accesses.overwritten if in_cache(entry[0])])
    inputs = [entry for entry in accesses.read if not in_cache(entry[0])]

    def run_on_the_cache() -> Accesses:
        present = contents_of(spans_of(inputs))
        put_back(inputs)
        later = run()
        put_back([entry for entry in later.overwritten if not in_cache(entry[0])])
        put_back(present)
        for log in (later.read, later.overwritten):
            log[:] = [entry for entry in log if in_cache(entry[0])]
        return later

    _queue(simulation, name, run_on_the_cache, None)


def launch(function: Any, grid: evaluator.Grid, arguments: Mapping[str, Any]) -> None:
    simulation = active()
    if not local.is_in_runner:
        arguments = {k: for_later(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    run = functools.partial(_run, simulation, function, grid, arguments)
    if local.is_in_runner:
        _for_the_runner(simulation, function.__name__, run)
    else:
        _queue(simulation, function.__name__, run, _likely_direction(simulation, run))
