"""What stands in for a native library: every function exists, and unknown ones are refused."""

import ctypes
import dis
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kvconform.sim.simulation import active, local

_CUDA_LIBRARY = re.compile(r"libcuda(rt)?[.-]")


def batch_copy_type(version: int) -> Any:
    """`cuMemcpyBatchAsync` as that version of the driver's API has it. CUDA 13 dropped the last
    argument but one, the index of the copy that failed."""
    return ctypes.CFUNCTYPE(ctypes.c_uint, *[ctypes.c_size_t] * (9 if version < 13000 else 8))


def unmodelled(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        raise active().refuse(name)

    return call


class Library(ModuleType):
    def __init__(
        self, name: str, refusal: Callable[[str], Any] = unmodelled, /, **functions: Any
    ) -> None:
        super().__init__(name)
        self._refusal = refusal
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refusal(f"{self.__name__}.{name}")


def _in_a_simulation(name: str) -> Callable[..., Any] | None:
    return unmodelled(name) if local.simulation else None


def cover_operators(stand_in: Callable[[str], Any] = _in_a_simulation) -> None:
    """vLLM's kernels live in `torch.ops._C*`. A missing one is our gap, not the subject's crash."""
    namespace: Any = torch._ops._OpNamespace
    find = namespace.__getattr__

    def find_or_refuse(operators: Any, name: str) -> Any:
        try:
            return find(operators, name)
        except AttributeError:
            is_kernel = operators.name.startswith("_C") and not name.startswith("_")
            # `hasattr` must still see that it is missing, or the subject would skip its fallback.
            frame = sys._getframe(1)
            is_used = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("LOAD_")
            refusal = stand_in(f"torch.ops.{operators.name}.{name}")
            if is_kernel and is_used and refusal:
                return refusal
            raise

    namespace.__getattr__ = find_or_refuse


def cover_cuda_libraries(library: Library, driver_bindings: Library) -> None:
    """Answer `ctypes.CDLL("libcuda...")` within examples, and `import cuda.bindings` always."""

    class Loader(ctypes.CDLL):
        def __new__(cls, name: Any = None, *args: Any, **kwargs: Any) -> Any:
            if local.simulation and _CUDA_LIBRARY.search(str(name)):
                return library
            return super().__new__(cls)

    vars(ctypes).update(CDLL=Loader)
    # Libraries that vLLM imports test their arguments for this type.
    vars(driver_bindings).update(CUstream=type("CUstream", (int,), {}))
    runtime = Library("cuda.bindings.runtime", library._refusal)
    bindings = Library("cuda.bindings", driver=driver_bindings, runtime=runtime)
    for module in (Library("cuda", bindings=bindings), bindings, driver_bindings, runtime):
        sys.modules[module.__name__] = module
