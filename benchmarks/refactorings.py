"""Machine-made changes to vLLM's source that leave its behaviour as it is."""

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

Sources = dict[str, str]
"""The text of each file, by its path from `vllm/` on."""
_KEYWORD, _WORKER_CALL = "is_dry_run", "report_readiness"
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "abstractmethod", "override"}


class Refactoring(NamedTuple):
    kind: str
    target: str
    apply: Callable[[Sources], dict[str, str | None]]
    """Returns the files that change. None deletes one."""
    renamed: dict[str, str]
    """What the author of such a change would put under `[renamed]`."""


def read_sources(root: Path) -> Sources:
    return {str(path.relative_to(root)): path.read_text() for path in root.glob("vllm/**/*.py")}


def _module(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")


def _replaced(sources: Sources, old: str, new: str) -> Sources:
    word = re.compile(rf"\b{re.escape(old)}\b")
    return {path: word.sub(new, text) for path, text in sources.items() if old in text}


def _trees_with(sources: Sources, name: str) -> dict[str, ast.Module]:
    word = re.compile(rf"\b{name}\b")
    return {p: ast.parse(text) for p, text in sources.items() if name in text and word.search(text)}


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _rename(name: str) -> Refactoring:
    new = f"{name}V2" if name.lstrip("_")[0].isupper() else f"{name}_v2"
    return Refactoring("rename", name, lambda sources: _replaced(sources, name, new), {name: new})


def _add_keyword(name: str) -> Refactoring:
    """To every function of that name, and to every call of one."""

    def apply(sources):
        trees = _trees_with(sources, name)
        for node in (node for tree in trees.values() for node in ast.walk(tree)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                node.args.kwonlyargs.append(ast.arg(_KEYWORD))
                node.args.kw_defaults.append(ast.Constant(False))
            elif isinstance(node, ast.Call) and _last_name(node.func) == name:
                node.keywords.insert(0, ast.keyword(_KEYWORD, ast.Constant(False)))
            elif isinstance(getattr(node, "ctx", None), ast.Store) and _last_name(node) == name:
                return {}  # a call might reach another function
        return {path: ast.unparse(tree) for path, tree in trees.items()}

    return Refactoring("add a keyword", name, apply, {})


def _move(path: str) -> Refactoring:
    old = _module(path)
    package, _, stem = old.rpartition(".")

    def apply(sources):
        changed = {}
        unqualified = re.compile(rf"from (\.|{re.escape(package)} import)")
        importers = {name: text for name, text in sources.items() if unqualified.search(text)}
        for importer, tree in _trees_with(importers, stem).items():
            for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
                above = _module(importer).split(".")[: -node.level] if node.level else []
                origin = ".".join([*above, *filter(None, [node.module])])
                aliases = [alias for alias in node.names if f"{origin}.{alias.name}" == old]
                if aliases or (node.level and origin == old):
                    node.module, node.level = origin, 0
                    for alias in aliases:
                        alias.name, alias.asname = f"{stem}_v2", alias.asname or stem
                    changed[importer] = ast.unparse(tree)
        changed |= _replaced(sources | changed, old, f"{old}_v2")
        # vLLM's top module imports lazily, from strings such as ".engine.arg_utils:EngineArgs".
        top, relative = "vllm/__init__.py", old.removeprefix("vllm")
        changed[top] = (sources | changed)[top].replace(f'"{relative}:', f'"{relative}_v2:')
        moved = f"{package.replace('.', '/')}/{stem}_v2.py"
        return changed | {moved: (sources | changed)[path], path: None}

    return Refactoring("move a module", old, apply, {old: f"{old}_v2"})


def _add_worker_call(path: str, function: str, statement: ast.stmt, executor: str) -> Refactoring:
    """A new method of the worker, which is called through the executor before `statement`."""

    def apply(sources):
        lines = sources[path].splitlines(keepends=True)
        call = f"{' ' * statement.col_offset}{executor}.collective_rpc({_WORKER_CALL!r})\n"
        lines.insert(statement.lineno - 1, call)
        worker = "vllm/v1/worker/gpu_worker.py"
        method = f"\nWorker.{_WORKER_CALL} = lambda self: (self.rank, self.device)\n"
        return {path: "".join(lines), worker: sources[worker] + method}

    return Refactoring("add a worker call", f"{function}:{statement.lineno}", apply, {})


def _worker_calls(path: str, function: ast.FunctionDef) -> Iterator[Refactoring]:
    for statement in ast.walk(function):
        is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
        used = is_simple and re.search(
            r"(self\.model_executor)\.|(self)\.collective_rpc\(", ast.unparse(statement)
        )
        if used:
            yield _add_worker_call(path, function.name, statement, used[1] or used[2])


def refactorings_of(
    path: str, source: str, executed: set[str], foreign_names: set[str]
) -> Iterator[Refactoring]:
    """Of the functions in `executed`, by qualified name. A name among `foreign_names` stays,
    since something outside vLLM's Python files may mean it too."""

    def visit(node: ast.AST, scope: str) -> Iterator[Refactoring]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.ClassDef):
                yield from visit(child, f"{scope}{child.name}.")
            elif isinstance(child, ast.FunctionDef) and scope + child.name in executed:
                attributes = (
                    part.attr
                    for part in ast.walk(child)
                    if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
                )
                names = {child.name, *scope.split(".")[:-1], *attributes} - foreign_names
                yield from map(_rename, names)
                is_plain = {*map(ast.unparse, child.decorator_list)} <= _PLAIN_DECORATORS
                if child.name in names and is_plain:
                    yield _add_keyword(child.name)
                yield from _worker_calls(path, child)

    yield from visit(ast.parse(source), "")
    if not path.endswith("__init__.py"):
        yield _move(path)
