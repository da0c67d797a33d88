"""Run in the child, where Triton's own interpreter is on the path."""

import functools
from collections import Counter
from unittest import mock

import torch
import triton
import triton.language as tl

from kvconform import trace
from kvconform.cases import files
from kvconform.sim.triton import evaluator, interpreter, launch
from kvconform.sim.triton.accesses import Accesses, spans_of

SCALE = tl.constexpr(3)


@triton.jit
def _halved(values):
    return values // 2 + values % 2


@triton.heuristics({"IS_LONG": lambda given: given["count"] > 4})
@triton.jit
def _arithmetic(source, target, count, IS_LONG: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, alias = offsets < count, offsets
    values = tl.load(source + offsets, mask=inside, other=-1)
    alias += 1
    if IS_LONG:
        values = tl.where(~(values > 0), _halved(values), tl.maximum(values, SCALE) * alias)
    values += tl.sum(values, axis=0).to(tl.int8) + tl.cumsum(values, 0) + tl.cdiv(count, 3)
    tl.store(target + offsets, values.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _transpose(source, target, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(source + rows * COLUMNS + columns, mask=rows > 0, other=0.0)
    tl.store(target + columns * ROWS + rows, tile)


@triton.jit
def _count(total, BLOCK: tl.constexpr):
    tl.atomic_max(total, 3 * tl.sum(tl.arange(0, BLOCK), axis=0))


def _own_kernels(device):
    numbers = torch.arange(-7, 6, dtype=torch.int32).to(device)
    for dtype in (torch.int64, torch.float32):
        _arithmetic[lambda given: (2,)](numbers, numbers.new_zeros(13, dtype=dtype), 13, BLOCK=8)
    for dtype in (torch.float16, torch.bfloat16):
        tile = torch.arange(8.0).to(dtype).to(device)
        _transpose[(1,)](tile, torch.empty_like(tile), 2, 4)


def _running(interpreter_, work):
    session = interpreter_.device.session(trace.Trace(), ())
    try:
        with session.running():
            result = work(session.torch_device)
            session.settle(0)
            return result
    finally:
        session.close()


def compare_with_the_interpreter(interpreter_, cases):
    """For each kernel, in how many launches the two read and wrote alike, and in how many not."""
    launches, run = Counter(), launch._run

    def effect(method, simulation, *kernel):
        accesses = Accesses(simulation, functools.partial(method, *kernel))
        return spans_of(accesses.read), accesses.take_back()

    def run_both(simulation, function, grid, arguments):
        if launches[function.__name__, True] < 4:
            ours, theirs = (
                effect(method, simulation, function, grid, arguments)
                for method in (evaluator.evaluate, interpreter.interpret)
            )
            launches[function.__name__, ours == theirs] += 1
        return run(simulation, function, grid, arguments)

    with mock.patch.object(launch, "_run", run_both):
        _running(interpreter_, _own_kernels)
        for name in cases:
            outcome = interpreter_.run_once(files.load(next(files.BUNDLED.rglob(f"{name}.yaml"))))
            assert not outcome.inconclusive, outcome.inconclusive
    return [[name, is_alike] for name, is_alike in launches]


def count_by_an_atomic(interpreter_, _):
    def count(device):
        total = torch.zeros(1, dtype=torch.int32, device=device)
        _count[(3,)](total, BLOCK=4)
        return total.tolist()

    return _running(interpreter_, count)
