"""`triton.language` over Python numbers and numpy arrays.

Integers are 64 bits wide, so an overflow of 32 bits goes unseen. A type that numpy lacks, such as
bfloat16, can be copied and nothing else. Whatever else goes wrong here raises, and the kernel is
then left to Triton's interpreter.
"""

import functools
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
    """One, or a block of them. Most of a block's lanes are masked off when it is used, so its
    addresses are worked out only then."""

    __slots__ = "base", "element", "offsets"
    __array_ufunc__ = None  # so that `block + pointer` comes here too

    def __init__(self, base: Any, element: DType, offsets: Any = None) -> None:
        self.base, self.element, self.offsets = base, element, offsets

    @property
    def address(self) -> Any:
        return self.base if self.offsets is None else self.base + self.offsets * self.element.size

    def __add__(self, offset: Any) -> "Pointer":
        if type(offset) is not Block:
            return Pointer(self.base + offset * self.element.size, self.element, self.offsets)
        offsets = offset if self.offsets is None else self.offsets + offset
        return Pointer(self.base, self.element, offsets)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return self.__add__(-offset)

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


def cast(value: Any, dtype: Any, bitcast: bool = False) -> Any:
    if bitcast and not (dtype.is_integer and np.asarray(value).dtype.kind in "iu"):
        raise TypeError("a bitcast of a floating-point number")
    value = value.address if type(value) is Pointer else value
    if type(dtype) is PointerType:
        return Pointer(value, dtype.element_ty)
    if isinstance(dtype, np.dtype):  # a block's own
        return _converted(value, dtype)
    if dtype.is_integer and dtype.size == 8 and type(value) is int:
        return value
    result = _converted(value, dtype.stored).astype(dtype.computed, copy=False)
    return result if result.ndim or not dtype.is_integer else result.item()


def _elements(log: Bytes, base: int, offsets: Any, element: DType) -> tuple[Any, Any]:
    """Notes an access to the elements at `offsets`, and returns the memory around them with the
    index of each one there."""
    size, count = element.size, len(offsets)
    if base % size:
        raise DeviceError("CUDA error: misaligned address")
    first, index = int(offsets[0]), slice(None)
    if count == 1 or offsets.tobytes() == np.arange(first, first + count).tobytes():
        start, end = base + first * size, base + (first + count) * size
        running.accesses.note(log, start, end)
    else:
        distinct = set(offsets.tolist())
        running.accesses.note_each(log, [base + offset * size for offset in distinct], size)
        start, end = base + min(distinct) * size, base + (max(distinct) + 1) * size
        index = offsets - min(distinct)
    return np.frombuffer(MEMORY[start:end], element.stored), index


def _lanes(pointer: Pointer, mask: Any) -> tuple[int, Any, Any]:
    """An address, the offsets from it that the mask selects, and the mask in the block's shape."""
    base, offsets = pointer.base, pointer.offsets
    if type(base) is Block:
        addresses = pointer.address
        offsets, remainders = np.divmod(addresses, pointer.element.size)
        base = int(np.max(remainders * (True if mask is None else mask)))
    if not (type(mask) is Block is type(offsets) and mask.shape == offsets.shape):
        offsets = np.int64(0) if offsets is None else offsets
        if type(mask) is Block:
            offsets, mask = np.broadcast_arrays(offsets, mask)
        else:
            mask = np.full(offsets.shape, mask is None or mask)
    mask = mask.astype(bool, copy=False)
    return int(base), offsets[mask], mask


_FIRST = np.zeros(1, np.int64)


def load(pointer: Pointer, mask: Any = None, other: Any = None, **hints: Any) -> Any:
    element, address = pointer.element, pointer.base
    if pointer.offsets is None and type(address) is not Block is not type(mask):
        if mask is not None and not mask:
            return 0 if other is None else other
        accesses = running.accesses
        if not element.is_integer or address % element.size:
            return _elements(accesses.read, int(address), _FIRST, element)[0][0].copy()
        data = accesses.note(accesses.read, address, address + element.size)
        return int.from_bytes(data, "little", signed=element.is_signed)
    address, offsets, mask = _lanes(pointer, mask)
    result = np.zeros(mask.shape, element.computed)
    if not (other is None or (type(other) is int and other == 0)):
        result[...] = _converted(other, element.computed)
    if len(offsets):
        memory, index = _elements(running.accesses.read, address, offsets, element)
        result[mask] = memory[index]
    return result


def store(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> None:
    element, address, accesses = pointer.element, pointer.base, running.accesses
    if pointer.offsets is None and type(address) is not Block is not type(mask):
        if mask is not None and not mask:
            return
        if type(value) is int and element.is_integer and not address % element.size:
            accesses.note(accesses.overwritten, address, end := address + element.size)
            wrapped = value % (1 << element.primitive_bitwidth)
            MEMORY[address:end] = wrapped.to_bytes(element.size, "little")
            return
        address, offsets = int(address), _FIRST
    else:
        address, offsets, mask = _lanes(pointer, mask)
        if type(value) is Block:
            value = value if value.shape == mask.shape else np.broadcast_to(value, mask.shape)
            value = value[mask]
    if len(offsets):
        memory, index = _elements(accesses.overwritten, address, offsets, element)
        memory[index] = _converted(value, element.stored)


def _atomic_add(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> Any:
    """Programs run one after another, so only the lanes of one block could collide."""
    if type(pointer.address) is Block:
        raise NotImplementedError("triton.language.atomic_add on a block of pointers")
    before = load(pointer, mask)
    store(pointer, before + value, mask)
    return before


def _where(condition: Any, a: Any, b: Any) -> Any:
    if type(condition) is not Block:
        chosen, other = (a, b) if condition else (b, a)
        is_as_it_is = type(chosen) is Block and type(other) is int and chosen.dtype.kind == "i"
        if is_as_it_is or Block not in (type(a), type(b)):
            return chosen
    return np.where(condition, a, b)


def _for_both(on_scalars: Callable[..., Any], on_blocks: Callable[..., Any]) -> Callable[..., Any]:
    """numpy is slow on single numbers, which are most of what a kernel computes with."""
    return lambda a, b: on_blocks(a, b) if Block in (type(a), type(b)) else on_scalars(a, b)


def _is_natural(a: Any, b: Any) -> bool:
    """Whether C's division is Python's, for which numpy has much faster loops."""
    return type(b) is int and b > 0 and a.dtype.kind == "i" and a.flat[a.argmin()] >= 0


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(block: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
        result = reduce(block, axis=axis, keepdims=keep_dims)
        return result.item() if isinstance(result, np.integer) else result

    return reduced


@functools.cache
def _arange(start: int, end: int) -> Any:
    if end <= start or (end - start) & (end - start - 1):
        raise DeviceError(f"Triton refuses arange({start}, {end}): it must be a power of 2 long")
    return np.arange(start, end)


def _filled(shape: Any, value: Any, dtype: Any) -> Any:
    return np.full(shape, _converted(value, getattr(dtype, "computed", dtype)))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


# As in C: division truncates, and a remainder has the sign of the dividend.
divide = _for_both(
    lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b),
    lambda a, b: a // b if _is_natural(a, b) else (a - np.fmod(a, b)) // b,
)
remainder = _for_both(
    lambda a, b: a - b * divide(a, b),
    lambda a, b: a - a // b * b if _is_natural(a, b) else np.fmod(a, b),
)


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
    arange=_arange,
    full=_filled,
    zeros=lambda shape, dtype: _filled(shape, 0, dtype),
    zeros_like=np.zeros_like,
    broadcast_to=np.broadcast_to,
    load=load,
    store=store,
    atomic_add=_atomic_add,
    cast=cast,
    where=_where,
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
