"""The lines that a search is steered towards: those that changed, and those of `--target`."""

import ast
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from kvconform.core import source
from kvconform.core.errors import UsageError
from kvconform.core.validation import expanded, read_text, suggestion
from kvconform.coverage import changed_lines, probes

_FRAME = re.compile(r'File "([^"]+)", line \d+,? in ([\w<>]+)')


class Target(NamedTuple):
    given: str
    functions: tuple[tuple[str, str], ...]
    """Each with its file. A traceback has several, of which some may not be loaded here."""

    @classmethod
    def read(cls, given: str, folder: Path) -> "Target":
        if named := re.fullmatch(r"(.+\.py)::?([\w.]+)", given.strip()):
            return cls(given, ((named[1], named[2]),))
        if not (path := folder / expanded(given)).is_file():
            raise UsageError(f"target: {given} is neither FILE.py:FUNCTION nor a file")
        if not (frames := _FRAME.findall(read_text(path))):
            raise UsageError(f"target: {given} holds no Python traceback; or give FILE.py:FUNCTION")
        return cls(given, tuple(frames))


def _functions(node: ast.AST, scope: str = "") -> Iterator[tuple[str, range]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield f"{scope}.{child.name}", range(child.lineno, (child.end_lineno or 0) + 1)
        if not isinstance(child, ast.expr):
            is_a_class = isinstance(child, ast.ClassDef)
            yield from _functions(child, f"{scope}.{child.name}" if is_a_class else scope)  # type: ignore[attr-defined]


def _is_file_of(given: str, path: str) -> bool:
    """Whether `given` names the module at `path`. It may be partial, or from another machine."""
    given = "/" + given.replace("\\", "/").removeprefix("./")
    return given.endswith(f"/{path}") or f"/{path}".endswith(given)


@functools.cache
def _lines_of(target: Target, path: str, text: bytes) -> frozenset[int]:
    names = tuple(f".{name}" for file, name in target.functions if _is_file_of(file, path))
    functions = _functions(ast.parse(text)) if names else ()
    return frozenset(n for name, lines in functions if name.endswith(names) for n in lines)


class Aim(NamedTuple):
    base: changed_lines.Roots = ()
    targets: tuple[Target, ...] = ()

    def changed(self, path: str, text: bytes) -> frozenset[int]:
        return changed_lines.of_module(path, text, self.base)

    def targeted(self, path: str, text: bytes) -> frozenset[int]:
        return frozenset().union(*(_lines_of(target, path, text) for target in self.targets))

    def lines(self, path: str, text: bytes) -> frozenset[int]:
        return self.changed(path, text) | self.targeted(path, text)

    def measure_outside_the_connector(self, engine_modules: Sequence[str]) -> None:
        """The aimed lines of loaded modules, such as those of vLLM's scheduler and model runner."""
        files = [file for target in self.targets for file, _ in target.functions]
        for name, module in list(sys.modules.items()) if self.base or files else ():
            is_a_candidate = isinstance(module, ModuleType) and source.is_the_subjects(name)
            file = vars(module).get("__file__") if is_a_candidate else None
            if not (file and file.endswith(".py")):
                continue
            path, is_the_engines = source.path_of(name, file), name.startswith((*engine_modules,))
            is_wanted = (is_the_engines and self.base) or any(_is_file_of(f, path) for f in files)
            if is_wanted and path not in probes.measured:
                text = Path(file).read_bytes()
                lines = self.lines(path, text) if is_the_engines else self.targeted(path, text)
                probes.measure_lines(module, path, text, lines)
        for target in self.targets:
            self._require_a_function(target)

    def _require_a_function(self, target: Target) -> None:
        modules = probes.measured.items()
        if any(_lines_of(target, path, module.text) for path, module in modules):
            return
        file, name = target.functions[-1]
        texts = [module.text for path, module in modules if _is_file_of(file, path)]
        if not texts:
            raise UsageError(f"target {target.given}: the subject has loaded no file {file}")
        names = [
            each.rpartition(".")[2] for text in texts for each, _ in _functions(ast.parse(text))
        ]
        raise UsageError(f"target {target.given}: {file} has no {name}; {suggestion(name, names)}")
