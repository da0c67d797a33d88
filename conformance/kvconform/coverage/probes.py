"""Notes which of the connector's statements and branches run.

A tracer would halve the search's speed, and the simulator needs the one that Python allows. So
each statement gets a store into an array before it, as its module is imported. That calls nothing
and keeps every line's number, so threads switch and errors point where they did.
"""

import ast
import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from kvconform.core import source

_ARRAY = "__kvconform_reached__"
# Such a function's source or bytecode is compiled for a device.
_COMPILERS = ("jit", "compile", "script")


Kind = Literal["line", "branch", "function"]
Line = tuple[str, int]
"""A statement, or a branch of an `if`: its module's path and the number of its probe there."""


class Probe(NamedTuple):
    kind: Kind
    label: Any
    line: int


class Measured(NamedTuple):
    probes: list[Probe]
    reached: bytearray
    text: bytes
    is_whole: bool = True
    """If not, only the lines that one run aims at are measured."""

    def missed(self, kind: str) -> list[Any]:
        pairs = zip(self.probes, self.reached, strict=True)
        own = [(probe.label, hit) for probe, hit in pairs if probe.kind == kind]
        hits = {label for label, hit in own if hit}
        return [label for label in dict(own) if label not in hits]

    def total(self, kind: str) -> int:
        return len({probe.label for probe in self.probes if probe.kind == kind})


measured: dict[str, Measured] = {}
"""By the path of each module, from its package on."""


@contextlib.contextmanager
def watching(chosen: Callable[[str, Measured], Iterable[int]]) -> Iterator[list[Line]]:
    """Gives a list, which afterwards has those of the chosen probes that were reached meanwhile."""

    def reached() -> list[Line]:
        modules = list(measured.items())  # any example may import more
        return [(path, n) for path, m in modules for n in chosen(path, m) if m.reached[n]]

    earlier, meanwhile = reached(), list[Line]()
    for path, probe in earlier:
        measured[path].reached[probe] = 0
    try:
        yield meanwhile
    finally:
        meanwhile += reached()
        for path, probe in earlier:
            measured[path].reached[probe] = 1


def forget_aimed_lines() -> None:
    for path in [path for path, module in measured.items() if not module.is_whole]:
        del measured[path]


def start_afresh(under: str = "") -> None:
    for module in (module for path, module in measured.items() if path.startswith(under)):
        module.reached[:] = bytes(len(module.reached))


class _Instrumenter:
    def __init__(self, only: Container[int] | None) -> None:
        self.probes: list[Probe] = []
        self._only = only

    def _probe(self, kind: Kind, label: Any, place: ast.stmt) -> ast.stmt:
        at: Any = {"lineno": place.lineno, "col_offset": place.col_offset}
        if self._only is not None and (kind == "function" or place.lineno not in self._only):
            return ast.Pass(**at)
        index = ast.Constant(len(self.probes), **at)
        target = ast.Subscript(ast.Name(_ARRAY, ast.Load(), **at), index, ast.Store(), **at)
        self.probes.append(Probe(kind, label, place.lineno))
        return ast.Assign([target], ast.Constant(1, **at), **at)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: str) -> None:
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        has_docstring = ast.get_docstring(node, clean=False) is not None
        docstring, body = node.body[:has_docstring], node.body[has_docstring:]
        if "abstractmethod" in decorators or any(word in decorators for word in _COMPILERS):
            return
        if any(not isinstance(getattr(s, "value", s), ast.Constant | ast.Pass) for s in body):
            entry = self._probe("function", scope + node.name, body[0])
            node.body = [*docstring, entry, *self.block(body, f"{scope}{node.name}.", True)]

    def block(self, body: list[ast.stmt], scope: str, is_in_function: bool) -> Iterator[ast.stmt]:
        for node in body:
            if is_in_function and not isinstance(node, ast.Global | ast.Nonlocal):
                yield self._probe("line", node.lineno, node)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._function(node, scope)
            elif isinstance(node, ast.ClassDef):
                node.body = list(self.block(node.body, f"{scope}{node.name}.", False))
            else:
                self._nested_blocks(node, scope, is_in_function)
            yield node

    def _nested_blocks(self, node: ast.stmt, scope: str, is_in_function: bool) -> None:
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                if statements := getattr(part, name, None):
                    setattr(part, name, list(self.block(statements, scope, is_in_function)))
        if is_in_function and isinstance(node, ast.If):
            node.body.insert(0, self._probe("branch", f"{node.lineno} true", node))
            node.orelse.insert(0, self._probe("branch", f"{node.lineno} false", node))


def _instrumented(
    module: ModuleType, path: str, text: bytes, only: Container[int] | None = None
) -> CodeType:
    tree, instrumenter = ast.parse(text, str(module.__file__)), _Instrumenter(only)
    tree.body = list(instrumenter.block(tree.body, "", False))
    vars(module)[_ARRAY] = reached = bytearray(len(instrumenter.probes))
    measured[path] = Measured(instrumenter.probes, reached, text, only is None)
    return compile(tree, str(module.__file__), "exec", dont_inherit=True)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield inner
        yield from _code_within(inner)


def measure_lines(module: ModuleType, path: str, text: bytes, lines: Collection[int]) -> None:
    """Adds probes to a module that is loaded already, by giving its functions new code."""
    if not (lines or _ARRAY in vars(module)):
        measured[path] = Measured([], bytearray(), text, is_whole=False)
        return
    whole = _instrumented(module, path, text, lines)
    codes = {(code.co_qualname, code.co_firstlineno): code for code in _code_within(whole)}
    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
    for member in (member for owner in owners for member in vars(owner).values()):
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        if isinstance(member, FunctionType | classmethod | staticmethod):
            function = inspect.unwrap(member)  # type: ignore[arg-type]
            if getattr(function, "__globals__", None) is vars(module):
                old = function.__code__
                function.__code__ = codes.get((old.co_qualname, old.co_firstlineno), old)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        path = source.path_of(self.name, self.path)
        exec(_instrumented(module, path, self.get_data(self.path)), vars(module))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, is_measured: Callable[[str], bool]) -> None:
        self._is_measured = is_measured

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._is_measured(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


def measure(is_measured: Callable[[str], bool]) -> None:
    """The modules with such names that are imported from now on."""
    sys.meta_path.insert(0, _Finder(is_measured))
