"""Loads the adapter's modules, so that they can be written in plain Python against vLLM's names.

Their `from vllm... import` statements follow a definition that has moved to another module. With
`[renamed]` in the settings, their imports, attributes and keywords take the new spellings too.
vLLM and the subject are left as they are, so a stale name in either is still an error.
"""

import ast
import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import inspect
import sys
from collections.abc import Callable
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from kvconform.core.errors import MissingName
from kvconform.core.losses import RENAMED
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.seams import sources

_ADAPTER = "kvconform_adapters.vllm."


def _defined_in(module: str, name: str) -> list[Any]:
    """The definition, or nothing. An import that fails within the module is vLLM's own error."""
    try:
        owner = __import__(module, fromlist=[name])
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return []
    return [getattr(owner, name)] if hasattr(owner, name) else []


def find(module: str, name: str) -> Any:
    """`from module import name`, wherever that is now."""
    new_module = RENAMED.get(f"{module}.{name}", "").rpartition(".")[0] or RENAMED.get(module)
    spellings = dict.fromkeys([name, seams.new_spelling(name)])
    for home in filter(None, (module, new_module)):
        for spelt in spellings:
            for definition in _defined_in(home, spelt):
                return definition
    for spelt in reversed(spellings):
        if found := sources.new_home_of(spelt, module):
            return getattr(importlib.import_module(found), spelt)
    raise MissingName(f"{module}.{name}")


def _import(
    module: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if fromlist and module.partition(".")[0] == "vllm":
        return SimpleNamespace(**{name: find(module, name) for name in fromlist})
    return builtins.__import__(module, globals, locals, fromlist, level)


class _Respelt:
    """Stands for an object in `object.old_name`."""

    def __init__(self, owner: Any) -> None:
        vars(self)[""] = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(owner := vars(self)[""], seams.spelling(owner, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(owner := vars(self)[""], seams.spelling(owner, name), value)


def _with_new_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for a function in `function(old_name=...)`."""
    parameters: Any = ()
    with contextlib.suppress(ValueError):  # a built-in may have no signature
        parameters = inspect.signature(function).parameters

    def spelt(key: str) -> str:
        new = seams.new_spelling(key)
        return new if new in parameters and key not in parameters else key

    return lambda *args, **kwargs: function(*args, **{spelt(k): v for k, v in kwargs.items()})


def _is_renamed(name: str) -> bool:
    return seams.new_spelling(name) != name


def _wrapped(helper: Callable[..., Any], node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(helper.__name__, ast.Load()), [node], [])


class _Respelling(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if _is_renamed(node.attr):
            node.value = _wrapped(_Respelt, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if any(keyword.arg and _is_renamed(keyword.arg) for keyword in node.keywords):
            node.func = _wrapped(_with_new_keywords, node.func)
        return node


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        if not RENAMED:
            return super().get_code(fullname)
        tree = _Respelling().visit(ast.parse(self.get_data(self.path)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")

    def exec_module(self, module: ModuleType) -> None:
        helpers = {helper.__name__: helper for helper in (_Respelt, _with_new_keywords)}
        vars(module)["__builtins__"] = vars(builtins) | helpers | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = name.startswith(_ADAPTER) and importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


@functools.cache
def install() -> None:
    """Call before any module that names something of vLLM's is imported."""
    sys.meta_path.insert(0, _Finder())
