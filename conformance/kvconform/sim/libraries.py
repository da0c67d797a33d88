"""What stands in for a native library: every function exists, and unknown ones are refused."""

import ctypes
import ctypes.util
import dis
import importlib.machinery
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kvconform.core import source
from kvconform.sim.simulation import active, local

_CUDA_LIBRARY = re.compile(r"libcuda(rt)?[.-]")


class Use:
    of_cuda = False
    """Whether the subject has loaded or called the simulator's CUDA library."""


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
        self.__spec__ = importlib.machinery.ModuleSpec(name, None)  # or `find_spec` would raise
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refusal(f"{self.__name__}.{name}")


def _in_a_simulation(name: str) -> Callable[..., Any] | None:
    return unmodelled(name) if local.simulation else None


_stand_ins: list[Callable[[str], Any]] = []
_find_operator: Any = torch._ops._OpNamespace.__getattr__


def _find_or_stand_in(operators: Any, name: str) -> Any:
    try:
        return _find_operator(operators, name)
    except AttributeError:
        is_kernel = operators.name not in ("aten", "prims") and not name.startswith("_")
        # `hasattr` must still see that it is missing, or the subject would skip its fallback.
        frame = sys._getframe(1)
        is_used = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("LOAD_")
        if is_kernel and is_used and not frame.f_globals["__name__"].startswith("torch."):
            for stand_in in reversed(_stand_ins):
                if function := stand_in(f"torch.ops.{operators.name}.{name}"):
                    return function
        raise


def cover_operators(stand_in: Callable[[str], Any] = _in_a_simulation) -> None:
    """An operator whose library is not loaded is this machine's gap, not the subject's crash.
    `stand_in` gives a function in its place, or None to leave that to an earlier one."""
    _stand_ins.append(stand_in)
    namespace: Any = torch._ops._OpNamespace
    namespace.__getattr__ = _find_or_stand_in


def _asker() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    return next((name for name in packages if name not in ("ctypes", "kvconform")), "")


def cover_cuda_libraries(library: Library, driver: Library, runtime: Library) -> None:
    """Answer `ctypes.CDLL("libcuda...")` to the subject, and `import cuda.bindings` to anybody."""

    def is_for_the_subject() -> bool:
        return bool(local.simulation) or _asker() in source.own_packages

    class Loader(ctypes.CDLL):
        def __new__(cls, name: Any = None, *args: Any, **kwargs: Any) -> Any:
            if _CUDA_LIBRARY.search(str(name)) and is_for_the_subject():
                Use.of_cuda |= _asker() in source.own_packages
                return library
            return super().__new__(cls)

    def find_library(name: str) -> str | None:
        is_ours = name in ("cuda", "cudart") and is_for_the_subject()
        return f"lib{name}.so" if is_ours else find_on_this_machine(name)

    find_on_this_machine = ctypes.util.find_library
    vars(ctypes.util).update(find_library=find_library)
    vars(ctypes).update(CDLL=Loader, cdll=ctypes.LibraryLoader(Loader))
    bindings = Library("cuda.bindings", driver=driver, runtime=runtime)
    cuda = Library("cuda", bindings=bindings, cuda=driver, cudart=runtime)
    sys.modules.update({module.__name__: module for module in (cuda, bindings, driver, runtime)})
    sys.modules.update({"cuda.cuda": driver, "cuda.cudart": runtime})
