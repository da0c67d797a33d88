"""`triton.language` over Python numbers and numpy arrays.

Integers are 64 bits wide, so an overflow of 32 bits goes unseen. A type that numpy lacks, such as
bfloat16, can be copied and nothing else. Whatever else goes wrong here raises, and the kernel is
then left to Triton's interpreter.
"""

import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kvconform.sim.memory import MEMORY
from kvconform.sim.simulation import DeviceError
from kvconform.sim.triton.accesses import Bytes, running

Block = np.ndarray


class DType:
    def __init__(self, name: str, stored_as: str) -> None:
        self.name, self.stored = name, np.dtype(stored_as)
        self.size = self.stored.itemsize
        self.primitive_bitwidth = 8 * self.size
        self.is_integer = self.stored.kind in "iu"
        self.is_signed = self.stored.kind == "i"
        self.computed = np.dtype(np.int64) if self.is_integer else self.stored

    def __repr__(self) -> str:
        return f"tl.{self.name}"


_STORED_AS = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "int1": "bool",
    "bfloat16": "V2",
    "float8e4nv": "V1",
    "float8e5": "V1",
}
DTYPES = {name: DType(name, stored_as) for name, stored_as in _STORED_AS.items()}


class PointerType(NamedTuple):
    element_ty: DType


class Pointer:
    """One, or a block of them."""

    __slots__ = "address", "element"
    __array_ufunc__ = None  # so that `block + pointer` comes here too

    def __init__(self, address: Any, element: DType) -> None:
        self.address, self.element = address, element

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.address + offset * self.element.size, self.element)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return Pointer(self.address - offset * self.element.size, self.element)

    def __getitem__(self, index: Any) -> "Pointer":
        return Pointer(self.address[index], self.element)

    @property
    def dtype(self) -> PointerType:
        return PointerType(self.element)

    type = dtype


def _converted(value: Any, dtype: "np.dtype[Any]") -> Any:
    value = np.asarray(value)
    if value.dtype != dtype and "V" in (value.dtype.kind, dtype.kind):
        if value.dtype.kind == "V" or value.any():
            raise TypeError("a conversion of bfloat16 or float8")
        return np.zeros(value.shape, dtype)
    return value.astype(dtype, copy=False)


def cast(value: Any, dtype: Any) -> Any:
    value = value.address if type(value) is Pointer else value
    if type(dtype) is PointerType:
        return Pointer(value, dtype.element_ty)
    if isinstance(dtype, np.dtype):  # a block's own
        return _converted(value, dtype)
    if dtype.is_integer and dtype.size == 8 and type(value) is int:
        return value
    result = _converted(value, dtype.stored).astype(dtype.computed, copy=False)
    return result if result.ndim or not dtype.is_integer else result.item()


def _elements(log: Bytes, addresses: Any, element: DType) -> tuple[Any, Any]:
    """Notes an access, and returns the memory around it with the index of each address there."""
    size, first, last = element.size, int(addresses[0]), int(addresses[-1])
    index: Any = slice(None)
    if last - first == (len(addresses) - 1) * size and (
        len(addresses) < 3 or (addresses[1:] > addresses[:-1]).all()
    ):
        running.accesses.note(log, first, last + size)
        is_misaligned = first % size
    else:
        running.accesses.note_each(log, addresses, size)
        first, last = int(addresses.min()), int(addresses.max())
        index, is_misaligned = (addresses - first) // size, (addresses % size).any()
    if is_misaligned:
        raise DeviceError("CUDA error: misaligned address")
    return np.frombuffer(MEMORY[first : last + size], element.stored), index


def _lanes(pointer: Pointer, mask: Any) -> tuple[Any, Any]:
    addresses = pointer.address
    if type(mask) is Block and type(addresses) is Block and mask.shape == addresses.shape:
        return addresses[mask], mask
    addresses, mask = np.broadcast_arrays(addresses, True if mask is None else mask)
    return addresses[mask.astype(bool)], mask.astype(bool)


def load(pointer: Pointer, mask: Any = None, other: Any = None, **hints: Any) -> Any:
    element, other = pointer.element, 0 if other is None else other
    if type(pointer.address) is not Block and type(mask) is not Block:
        if mask is not None and not mask:
            return other
        accesses, address = running.accesses, pointer.address
        if not element.is_integer or address % element.size:
            return _elements(accesses.read, (address,), element)[0][0].copy()
        data = accesses.note(accesses.read, address, address + element.size)
        return int.from_bytes(data, "little", signed=element.is_signed)
    addresses, mask = _lanes(pointer, mask)
    result = np.empty(mask.shape, element.computed)
    result[...] = _converted(other, element.computed)
    if len(addresses):
        memory, index = _elements(running.accesses.read, addresses, element)
        result[mask] = memory[index]
    return result


def store(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> None:
    addresses: Any = (pointer.address,) if mask is None or mask is True else ()
    if type(pointer.address) is Block or (type(mask) is not bool and mask is not None):
        addresses, mask = _lanes(pointer, mask)
        if type(value) is Block:
            value = (value if value.shape == mask.shape else np.broadcast_to(value, mask.shape))[
                mask
            ]
    if len(addresses):
        memory, index = _elements(running.accesses.overwritten, addresses, pointer.element)
        memory[index] = _converted(value, pointer.element.stored)


def _for_both(on_scalars: Callable[..., Any], on_blocks: Callable[..., Any]) -> Callable[..., Any]:
    """numpy is slow on single numbers, which are most of what a kernel computes with."""
    return lambda *values: (on_blocks if Block in map(type, values) else on_scalars)(*values)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(block: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
        result = reduce(block, axis=axis, keepdims=keep_dims)
        return result.item() if isinstance(result, np.integer) else result

    return reduced


def _filled(shape: Any, value: Any, dtype: Any) -> Any:
    return np.full(shape, _converted(value, getattr(dtype, "computed", dtype)))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


# As in C: division truncates, and a remainder has the sign of the dividend.
divide = _for_both(
    lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b),
    lambda a, b: (a - np.fmod(a, b)) // b,
)
remainder = _for_both(lambda a, b: a - b * divide(a, b), np.fmod)


def invert(value: Any) -> Any:
    return not value if type(value) is bool else ~value


class _Program(threading.local):
    index: tuple[int, ...]
    grid: tuple[int, ...]


program = _Program()


class NotEvaluated:
    """A name of Triton's that the evaluator lacks. A module may mention it, as long as no kernel
    that runs here calls it."""

    def __init__(self, name: str) -> None:
        self.path = name

    def __getattr__(self, name: str) -> "NotEvaluated":
        return missing_from(self.path)(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(self.path)


def missing_from(owner: str) -> Callable[[str], NotEvaluated]:
    def attribute(name: str) -> NotEvaluated:
        if name.startswith("__"):
            raise AttributeError(name)
        return NotEvaluated(f"{owner}.{name}")

    return attribute


tl = types.ModuleType("triton.language")
vars(tl).update(
    DTYPES,
    __getattr__=missing_from("triton.language"),
    constexpr=lambda value: value,
    dtype=DType,
    pointer_type=PointerType,
    program_id=lambda axis: program.index[axis],
    num_programs=lambda axis: program.grid[axis],
    range=lambda *bounds, **hints: range(*bounds),
    static_range=range,
    arange=np.arange,
    full=_filled,
    zeros=lambda shape, dtype: _filled(shape, 0, dtype),
    zeros_like=np.zeros_like,
    broadcast_to=np.broadcast_to,
    load=load,
    store=store,
    cast=cast,
    where=_for_both(lambda condition, a, b: a if condition else b, np.where),
    maximum=_for_both(max, np.maximum),
    minimum=_for_both(min, np.minimum),
    cdiv=lambda a, b: divide(a + b - 1, b),
    abs=abs,
    sum=_reduction(np.sum),
    max=_reduction(np.max),
    min=_reduction(np.min),
    cumsum=lambda block, axis=0: np.cumsum(block, axis),
    multiple_of=lambda value, hint: value,
    max_contiguous=lambda value, hint: value,
    assume=_nothing,
    static_assert=_nothing,
    debug_barrier=_nothing,
)
