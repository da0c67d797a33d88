"""Small machine-made changes to a file of Python, none of which moves a line."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

# What only reports on a program, or says that it has gone wrong already.
_ONLY_REPORTS = ("logger.", "stats", "metric", "event_tracker", "events_tracker")


class Mutant(NamedTuple):
    path: str
    function: str
    statement_line: int
    kind: str
    span: tuple[int, int, int, int]
    text: str

    def applied_to(self, source: str) -> str:
        lines = source.encode().splitlines(keepends=True)
        line, column, last_line, last_column = self.span
        padded = f"({self.text}{chr(10) * (last_line - line)})".encode()
        changed = lines[line - 1][:column] + padded + lines[last_line - 1][last_column:]
        return b"".join([*lines[: line - 1], changed, *lines[last_line:]]).decode()


def _changes(statement: ast.stmt) -> Iterator[tuple[str, ast.AST, str]]:
    is_a_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    # Dropping the assignment of a local name would mostly give a NameError, which says nothing.
    changes_state = isinstance(statement, ast.AugAssign | ast.Delete) or (
        isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Name)
    )
    if is_a_call or changes_state or isinstance(statement, ast.Break | ast.Continue):
        yield "dropped statement", statement, "None"
    if isinstance(statement, ast.If | ast.While):
        yield "flipped condition", statement.test, f"not ({ast.unparse(statement.test)})"
    own = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr))
    annotation = getattr(statement, "annotation", None)
    for node in (node for part in own if part is not annotation for node in ast.walk(part)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.FloorDiv):
            yield "off by one", node, f"{ast.unparse(node)} + 1"
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            nearest = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
            if other := nearest.get(type(node.ops[0])):
                changed = ast.Compare(node.left, [other()], node.comparators)
                yield "off by one", node, ast.unparse(changed)


def _functions(body: list[ast.stmt], scope: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{scope}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield scope + node.name, node


def mutants_of(path: str, source: str) -> Iterator[Mutant]:
    for name, function in _functions(ast.parse(source).body):
        for statement in (node for node in ast.walk(function) if isinstance(node, ast.stmt)):
            first_line = ast.unparse(statement).partition("\n")[0]
            if isinstance(statement, ast.Assert | ast.Raise | ast.FunctionDef) or any(
                word in name + first_line for word in _ONLY_REPORTS
            ):
                continue
            for kind, node, text in _changes(statement):
                span = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
                yield Mutant(path, name, statement.lineno, kind, span, text)
