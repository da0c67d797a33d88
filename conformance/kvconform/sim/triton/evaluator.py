"""Runs a kernel's own source as Python, one program after another."""

import ast
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from kvconform.sim.triton import language

Grid = tuple[int, ...]
_IN_TORCH = {"int1": "bool", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
_OF_TORCH = {getattr(torch, _IN_TORCH.get(n, n)): dtype for n, dtype in language.DTYPES.items()}
_HELPERS = {
    "__cast": language.cast,
    "__divide": language.divide,
    "__remainder": language.remainder,
    "__invert": language.invert,
}


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(helper, ast.Load()), list(arguments), [])


class _AsPython(ast.NodeTransformer):
    """Where the two languages differ."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            cast = _call("__cast", node.func.value, *node.args)
            cast.keywords = node.keywords
            return cast
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        helper = {ast.FloorDiv: "__divide", ast.Mod: "__remainder"}.get(type(node.op))
        return _call(helper, node.left, node.right) if helper else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("__invert", node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        """numpy would change the block in place, under its other names too."""
        value = ast.BinOp(ast.Name(ast.unparse(node.target), ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], self.visit(value)), node)


def rebound(function: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The globals that a kernel names, each converted."""
    known = function.__globals__ | inspect.getclosurevars(function).nonlocals
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & known.keys()
    return {name: convert(known[name]) for name in names - {function.__name__}}


def source_function(value: Any) -> Any:
    """What `triton.jit` was given, if it made this value."""
    return vars(value).get("fn") if hasattr(type(value), "is_a_kernel") else None


@functools.cache
def _translated(function: Any) -> Callable[..., Any]:
    lines, first = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    tree.body[0].decorator_list = []
    tree = ast.increment_lineno(ast.fix_missing_locations(_AsPython().visit(tree)), first - 1)
    names = rebound(function, lambda v: _translated(f) if (f := source_function(v)) else v)
    names |= {"__name__": function.__module__, **_HELPERS}
    exec(compile(tree, function.__code__.co_filename, "exec"), names)
    return names[function.__name__]  # type: ignore[no-any-return]


def as_argument(value: Any) -> Any:
    """A tensor stands for its address, which is fixed at the launch."""
    if isinstance(value, torch.Tensor):
        return language.Pointer(value.data_ptr(), _OF_TORCH[value.dtype])
    return value.item() if isinstance(value, np.generic) else value


def evaluate(function: Any, grid: Grid, arguments: Mapping[str, Any]) -> None:
    translated, program = _translated(function), language.program
    program.grid = grid
    for program.index in itertools.product(*map(range, grid)):
        translated(**arguments)
