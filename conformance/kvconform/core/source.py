"""Finds the line of the subject that is responsible for a call or an exception."""

import dis
import enum
import functools
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from kvconform.core.errors import describe


class Site(NamedTuple):
    """A line of the subject. `path` starts at its package, so it is the same on any machine."""

    path: str
    function: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}:{self.function}"

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class _Owner(enum.Enum):
    SUBJECT = enum.auto()
    HARNESS = enum.auto()
    PLUMBING = enum.auto()  # acts on behalf of whoever called it


_plumbing = {"torch", "numpy", "kvconform.sim", *sys.stdlib_module_names}
own_packages: set[str] = set()
"""The top-level packages of connectors from outside vLLM."""
WRONG_ARGUMENTS = re.compile(r"([\w.<>]+)\(\) (?:got|takes|missing) ")
"""How Python words such a `TypeError`. The group is the function's qualified name."""
_STACK_DEPTH = 8
_HARNESS = {"kvconform", "kvconform_adapters", "__main__"}


def look_through(module: str) -> None:
    """Attribute what `module` does to its callers, because it only forwards to native code."""
    _plumbing.add(module)
    _owner.cache_clear()


@functools.cache
def _owner(module: str) -> _Owner:
    parts = module.split(".")
    if any(".".join(parts[: depth + 1]) in _plumbing for depth in range(len(parts))):
        return _Owner.PLUMBING
    return _Owner.HARNESS if parts[0] in _HARNESS else _Owner.SUBJECT


def is_the_subjects(module: str) -> bool:
    return _owner(module) is _Owner.SUBJECT


@functools.cache
def path_of(module: str, filename: str) -> str:
    return module.replace(".", "/") + (
        "/__init__.py" if filename.endswith("__init__.py") else ".py"
    )


def _site(module: str, code: CodeType, line: int) -> Site:
    return Site(path_of(module, code.co_filename), code.co_name, line)


def caller(frame: FrameType | None = None) -> Site | None:
    """The subject's line on whose behalf `frame` runs, or None if it runs for the harness."""
    frame = frame or sys._getframe(1)
    while frame:  # not walk_stack, which works out a line number for each frame
        owner = _owner(module := frame.f_globals.get("__name__", "builtins"))
        if owner is not _Owner.PLUMBING:
            return _site(module, frame.f_code, frame.f_lineno) if owner is _Owner.SUBJECT else None
        frame = frame.f_back
    return None


def is_called_by_a_library() -> bool:
    """Whether a library called the function that asks."""
    return _owner(sys._getframe(2).f_globals.get("__name__", "builtins")) is _Owner.PLUMBING


def is_for_an_own_package() -> bool:
    site = caller(sys._getframe(1))
    return bool(site and site.path.partition("/")[0].removesuffix(".py") in own_packages)


def callers() -> list[Site]:
    """The subject's lines that led here, innermost first, back to where the harness called it."""
    sites = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        owner = _owner(module := frame.f_globals.get("__name__", "builtins"))
        if owner is _Owner.SUBJECT:
            sites.append(_site(module, frame.f_code, line))
        elif owner is _Owner.HARNESS and sites:
            break
    return sites


def innermost_frame_of_subject() -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(
        (f for f in frames if _owner(f.f_globals.get("__name__", "builtins")) is _Owner.SUBJECT),
        None,
    )


def library_call(frame: FrameType) -> str:
    """The outermost library function that `frame` runs within, such as `Queue.get`."""
    name = frame.f_code.co_qualname
    for outer, _ in traceback.walk_stack(frame):
        if _owner(outer.f_globals.get("__name__", "builtins")) is not _Owner.PLUMBING:
            break
        name = outer.f_code.co_qualname
    return name.lstrip("_")


def _passes_arguments_on(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    takes_any = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    is_ours = entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _HARNESS
    is_a_call = code.co_code[entry.tb_lasti] == dis.opmap["CALL_FUNCTION_EX"]
    return bool(takes_any and is_ours and is_a_call)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The error's frames, innermost first. If a hook refuses the arguments that a wrapper of ours
    passed on, the wrapper is left out, since it was the wrapper's caller that chose them."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    if isinstance(error, TypeError) and WRONG_ARGUMENTS.match(str(error)):
        while entries and _passes_arguments_on(entries[-1]):
            entries.pop()
    return [(entry.tb_frame, entry.tb_lineno) for entry in reversed(entries)]


def blame(error: BaseException, started_at: Site | None = None) -> Site | None:
    """The subject's line that raised `error`, or None if the harness raised it. A thread that runs
    only a library's function does so for the line that it was `started_at`."""
    for frame, line in frames_of(error):
        owner = _owner(module := frame.f_globals.get("__name__", "builtins"))
        if owner is not _Owner.PLUMBING:
            return _site(module, frame.f_code, line) if owner is _Owner.SUBJECT else None
    return started_at


def origin(error: BaseException) -> Site | None:
    """The line that raised `error`, whether it is the subject's or the harness's."""
    for frame, line in frames_of(error):
        if _owner(module := frame.f_globals.get("__name__", "builtins")) is not _Owner.PLUMBING:
            return _site(module, frame.f_code, line)
    return None


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made it, and not an operation that went wrong."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    opcode = frame and frame.tb_frame.f_code.co_code[frame.tb_lasti]
    return opcode == dis.opmap["RAISE_VARARGS"]


def subject_stack(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """The subject's innermost frames, outermost first, each with its line of source."""
    frames = []
    for frame, line in innermost_first:
        module, code = frame.f_globals.get("__name__", "builtins"), frame.f_code
        if _owner(module) is _Owner.SUBJECT:
            text = linecache.getline(code.co_filename, line).strip()
            frames.append(f"{_site(module, code, line)} in {code.co_name}\n    {text}")
    if left_out := len(frames[_STACK_DEPTH:]):
        frames[_STACK_DEPTH:] = [f"[outer frames left out: {left_out}]"]
    return "\n".join(reversed(frames))


def statement_of(error: BaseException) -> str:
    """The subject's line of source that raised it."""
    return subject_stack(frames_of(error)).rpartition("\n")[2].strip()


def with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while cause := chain[-1].__cause__ or (
        None if chain[-1].__suppress_context__ else chain[-1].__context__
    ):
        if cause in chain:
            break
        chain.append(cause)
    return chain


def stack_of(error: BaseException) -> str:
    """The subject's frames in the error's traceback, and in those of the errors that led to it."""
    parts = [subject_stack(frames_of(error))]
    for cause in with_causes(error)[1:]:
        parts += [f"caused by {describe(cause)}", subject_stack(frames_of(cause))]
    return "\n".join(filter(None, parts))


def definition(function: Callable[..., Any]) -> Site | None:
    """Where a hook of the subject is defined, for faults that lie in its answer."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None or _owner(function.__module__) is not _Owner.SUBJECT:
        return None
    return _site(function.__module__, code, code.co_firstlineno)


def site_in_file(filename: str, function: str, line: int, roots: Iterable[str]) -> Site | None:
    """The site of a frame in a dead process's stack dump, if that frame is the subject's."""
    inside = [filename[len(root) + 1 :] for root in roots if filename.startswith(root + "/")]
    path = min(inside, key=len, default=filename)
    is_subject = _owner(path.removesuffix(".py").replace("/", ".")) is _Owner.SUBJECT
    return Site(path, function, line) if is_subject and path.endswith(".py") else None
