"""Random programs on three streams. What a device makes of one, the simulator must allow."""

import ctypes
import itertools
import random
from typing import NamedTuple

import torch

from kvconform.harness.interpreter import Interpreter
from kvconform.trace import Role
from kvconform_hardware.probes.workbench import workbench

_STREAMS, _OBJECTS = 3, 2
_KINDS = ("write", "write", "read", "read", "record", "wait")
_LENGTH = 6
_HOLDS: tuple[Role | None, ...] = (None, "compute", "store")


class Instruction(NamedTuple):
    kind: str
    stream: int
    target: int
    """Which byte, or which event."""


def _program(seed: int) -> list[Instruction]:
    rng = random.Random(seed)
    kinds = [*rng.choices(_KINDS, k=_LENGTH - 1), "read"]
    return [Instruction(k, rng.randrange(_STREAMS), rng.randrange(_OBJECTS)) for k in kinds]


def _run(interpreter: Interpreter, seed: int, schedule: tuple[int, ...] | None) -> list[int]:
    """What each read saw. With a schedule, that decides the order; otherwise a hold skews it."""
    program = _program(seed)
    # Each instruction is one scheduling point. Carry on through them all, and choose afterwards.
    with workbench(interpreter, (0,) * _LENGTH + schedule if schedule else ()) as bench:
        module, session = bench.module, bench.session
        streams = [module.current_stream(), bench.side, module.Stream()]
        cells = [bench.on_device, bench.device_bytes()]
        events = [module.Event() for _ in range(_OBJECTS)]
        seen = torch.zeros(_LENGTH, dtype=torch.uint8, pin_memory=True)
        hold = None if schedule else _HOLDS[seed % len(_HOLDS)]
        if hold:
            session.hold(hold)
        for position, (kind, stream, target) in enumerate(program):
            with module.stream(streams[stream]):
                if kind == "write":
                    session.write("write", [(cells[target].data_ptr(), bytes([position + 1]))])
                elif kind == "read":
                    seen[position : position + 1].copy_(cells[target], non_blocking=True)
                else:
                    getattr(events[target], kind)(streams[stream])
        bench.pause()
        if hold:
            session.release(hold)
        module.synchronize()
        values = ctypes.string_at(seen.data_ptr(), _LENGTH)
    return [value for value, step in zip(values, program, strict=True) if step.kind == "read"]


def outcomes(interpreter: Interpreter, seeds: list[int]) -> list[list[int]]:
    results = []
    for seed in seeds:
        interpreter.journal.alive()
        results.append(_run(interpreter, seed, None))
    return results


def impossible(interpreter: Interpreter, observed: list[tuple[int, list[int]]]) -> list[int]:
    """The seeds whose outcome no order of the simulator's streams gives."""
    schedules = list(itertools.product(range(_STREAMS), repeat=_LENGTH))
    random.Random(0).shuffle(schedules)
    seeds = []
    for seed, outcome in observed:
        interpreter.journal.alive()
        if not any(_run(interpreter, seed, schedule) == outcome for schedule in schedules):
            seeds.append(seed)
    return seeds
