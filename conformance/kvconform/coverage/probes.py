"""Notes which of the connector's statements and branches run.

A tracer would halve the search's speed, and the simulator needs the one that Python allows. So
each statement gets a store into an array before it, as its module is imported. That calls nothing
and keeps every line's number, so threads switch and errors point where they did.
"""

import ast
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

from kvconform.core import source

_ARRAY = "__kvconform_reached__"
# Such a function's source or bytecode is compiled for a device.
_COMPILERS = ("jit", "compile", "script")


Kind = Literal["line", "branch", "function"]


class Probe(NamedTuple):
    kind: Kind
    label: Any
    line: int


class Measured(NamedTuple):
    probes: list[Probe]
    reached: bytearray
    text: bytes

    def missed(self, kind: str) -> list[Any]:
        pairs = zip(self.probes, self.reached, strict=True)
        own = [(probe.label, hit) for probe, hit in pairs if probe.kind == kind]
        hits = {label for label, hit in own if hit}
        return [label for label in dict(own) if label not in hits]

    def total(self, kind: str) -> int:
        return len({probe.label for probe in self.probes if probe.kind == kind})


measured: dict[str, Measured] = {}
"""By the path of each module, from its package on."""


def start_afresh(under: str = "") -> None:
    for module in (module for path, module in measured.items() if path.startswith(under)):
        module.reached[:] = bytes(len(module.reached))


class _Instrumenter:
    def __init__(self) -> None:
        self.probes: list[Probe] = []

    def _probe(self, kind: Kind, label: Any, place: ast.stmt) -> ast.stmt:
        at: Any = {"lineno": place.lineno, "col_offset": place.col_offset}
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


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        text = self.get_data(self.path)
        tree, instrumenter = ast.parse(text, self.path), _Instrumenter()
        tree.body = list(instrumenter.block(tree.body, "", False))
        own = Measured(instrumenter.probes, bytearray(len(instrumenter.probes)), text)
        measured[source.path_of(self.name, self.path)] = own
        vars(module)[_ARRAY] = own.reached
        code: CodeType = compile(tree, self.path, "exec", dont_inherit=True)
        exec(code, vars(module))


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
