"""Tells an error of the subject from one that comes of what this machine or the simulator lacks."""

import functools
import re
import sys

from kvconform.core import source
from kvconform.core.errors import MissingName, Unmodelled, describe
from kvconform.core.losses import one_line

# How torch says that it has no driver, or no CPU kernel for what a GPU can do.
_NO_GPU = re.compile(
    "not compiled with CUDA|ATen_cuda|'CUDA' backend|NVIDIA driver|No CUDA GPUs|dummy base class"
    "|not linked with support for|has no attribute '_cuda|not implemented for '|CUDA not available"
    "|type torch.cuda.* not available|without CUDA|requires CUDA|without a CUDA"
    "|Cannot access accelerator"
)
_NO_LIBRARY = re.compile("cannot open shared object|undefined symbol|dlopen")
# What torch raises for wrong arguments. The simulator passes those on, as a GPU would.
_OF_ARGUMENTS = (RuntimeError, ValueError, IndexError)
_ADAPTER = "kvconform_adapters.vllm"


def _is_a_stand_in(qualified_name: str) -> bool:
    names = qualified_name.partition(".<locals>")[0].split(".")

    def defines_it(module: object) -> bool:
        found = functools.reduce(lambda x, n: getattr(x, n, None), names, module)
        return str(getattr(found, "__module__", "")).startswith(_ADAPTER)

    return any(defines_it(m) for name, m in list(sys.modules.items()) if name.startswith(_ADAPTER))


def _does_not_fit(error: BaseException) -> bool:
    site, call = source.origin(error), source.WRONG_ARGUMENTS.match(str(error))
    is_in_the_adapter = bool(site and site.path.replace("/", ".").startswith(_ADAPTER))
    if isinstance(error, AttributeError):
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        return is_in_the_adapter or owner.__module__.startswith(_ADAPTER)
    if isinstance(error, TypeError):
        return is_in_the_adapter or bool(call and _is_a_stand_in(call[1]))
    return False


def misfit(error: BaseException) -> str | None:
    """One line on an error that says that the adapter and this vLLM do not fit together: one of
    them asked the other for a name that it lacks, or called it with other arguments."""
    for each in source.with_causes(error):
        if isinstance(each, MissingName):
            return str(each)
        if _does_not_fit(each):
            return f"kvconform's adapter does not fit this vLLM: {one_line(each)}"
    return None


def _cause_of(error: BaseException) -> str | None:
    modules = [f.f_globals.get("__name__", "") for f, _ in source.frames_of(error)]
    is_deliberate, origin = source.is_deliberate(error), modules[0] if modules else ""
    if isinstance(error, ImportError) or _NO_LIBRARY.search(str(error)):
        return "a package or native library is missing"
    if _NO_GPU.search(str(error)) and (origin.startswith("torch") or not is_deliberate):
        return "kvconform does not model what torch was asked to do"
    if origin.startswith("kvconform.sim") and not is_deliberate:
        is_passed_on = isinstance(error, _OF_ARGUMENTS) and type(error) is not NotImplementedError
        return None if is_passed_on else "the simulator failed"
    return None


def not_the_subjects_fault(error: BaseException) -> str | None:
    """Why not, also if the subject has wrapped the error in one of its own."""
    for each in source.with_causes(error):
        if isinstance(each, Unmodelled):
            return str(each)
        if cause := _cause_of(each):
            return f"{cause}: {describe(each)}"
    return misfit(error)
