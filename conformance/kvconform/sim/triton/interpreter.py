"""Triton's own interpreter, if it is installed, with its loads and stores noted."""

import contextlib
import functools
import importlib
import inspect
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kvconform.sim.triton import language
from kvconform.sim.triton.accesses import running
from kvconform.sim.triton.evaluator import Grid, rebound, source_function

_package: list[Any] = []


@contextlib.contextmanager
def _unhidden() -> Iterator[None]:
    """All others are to find no Triton, or they would look for its driver and its compiler."""
    sys.modules.pop("triton")
    if _package:
        sys.modules["triton"] = _package[0]
    try:
        yield
    finally:
        _package[:] = filter(None, [sys.modules.get("triton")])
        sys.modules["triton"] = None  # type: ignore[assignment]


class _Noting:
    """Stands between the interpreter and its four native functions that touch memory."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def _note(self, pointers: Any, mask: Any, size: int, *logs: str) -> None:
        addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)].tolist()
        for log in logs:
            running.accesses.note_each(getattr(running.accesses, log), addresses, size)

    def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        self._note(pointers, mask, np.dtype(dtype).itemsize, "read")
        return self._native.load(pointers, mask, other, dtype)

    def store(self, pointers: Any, values: Any, mask: Any) -> Any:
        self._note(pointers, mask, values.itemsize, "overwritten")
        return self._native.store(pointers, values, mask)

    def atomic_rmw(self, kind: Any, pointers: Any, values: Any, mask: Any, order: Any) -> Any:
        self._note(pointers, mask, values.itemsize, "read", "overwritten")
        return self._native.atomic_rmw(kind, pointers, values, mask, order)

    def atomic_cas(self, pointers: Any, expected: Any, values: Any, order: Any) -> Any:
        self._note(pointers, True, values.itemsize, "read", "overwritten")
        return self._native.atomic_cas(pointers, expected, values, order)


@functools.cache
def installed() -> Any:
    os.environ["TRITON_INTERPRET"] = "1"
    with _unhidden(), contextlib.suppress(ImportError):
        interpreter: Any = importlib.import_module("triton.runtime.interpreter")
        interpreter._interpreter = _Noting(interpreter._interpreter)
        return interpreter
    return None


def _in_tritons_terms(value: Any) -> Any:
    if function := source_function(value):
        return _kernel(function)
    if isinstance(value, language.DType):
        return getattr(installed().tl, value.name)
    if isinstance(value, language.NotEvaluated):
        return operator.attrgetter(value.path.removeprefix("triton."))(_package[0])
    if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "triton":
        return sys.modules[value.__name__]
    names = [name for name, own in vars(language.tl).items() if callable(own) and own is value]
    return getattr(installed().tl, names[0]) if names else value


@functools.cache
def _kernel(function: Any) -> Any:
    names = rebound(function, _in_tritons_terms) | {"__name__": function.__module__}
    names.setdefault("tl", installed().tl)  # by which the interpreter finds what to patch
    twin = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    return installed().InterpretedFunction(twin)


def _argument(value: Any, is_constant: bool) -> Any:
    interpreter = installed()
    if isinstance(value, language.Pointer):
        kind = interpreter.tl.pointer_type(_in_tritons_terms(value.element))
        handle = interpreter.TensorHandle(np.array([value.address], np.uint64), kind)
        return interpreter.tl.tensor(handle, kind)
    return _in_tritons_terms(value) if is_constant else interpreter._implicit_cvt(value)


def interpret(function: Any, grid: Grid, arguments: Mapping[str, Any]) -> None:
    interpreter, annotations = installed(), inspect.get_annotations(function)
    constants = {
        n for n, a in annotations.items() if a is language.tl.constexpr or "constexpr" in str(a)
    }
    with _unhidden():
        kernel = _kernel(function)
        values = {name: _argument(value, name in constants) for name, value in arguments.items()}
        program, patches = kernel.rewrite(), interpreter._patch_lang(kernel.fn)
        interpreter.interpreter_builder.set_grid_dim(*grid)
        try:
            for index in np.ndindex(grid):
                interpreter.interpreter_builder.set_grid_idx(*index)
                program(**values)
        finally:
            patches.restore()
