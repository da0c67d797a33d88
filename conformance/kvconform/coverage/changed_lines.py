"""Which of the connector's statements differ from those of the base of `--against`."""

import ast
import difflib
import functools
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

Roots = tuple[str, ...]
"""The base's `sys.path`."""


def _statements(node: ast.AST, depth: int = 0) -> Iterator[tuple[int, tuple[int, str]]]:
    """Each one's line, with its depth and its code but no body, comments or layout."""
    for child in ast.iter_child_nodes(node):
        is_a_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
        if isinstance(child, ast.stmt) and not is_a_docstring:
            yield child.lineno, (depth, ast.unparse(child).partition("\n")[0])
        if not isinstance(child, ast.expr):
            yield from _statements(child, depth + 1)


def between(before: bytes, after: bytes) -> set[int]:
    """The changed lines of `after`. A removed statement marks its two neighbours."""
    if before == after:
        return set()
    old, new = [*_statements(ast.parse(before))], [*_statements(ast.parse(after))]
    old_code, new_code = [code for _, code in old], [code for _, code in new]
    matcher = difflib.SequenceMatcher(a=old_code, b=new_code, autojunk=False)
    lines: set[int] = set()
    for kind, _, _, start, end in matcher.get_opcodes():
        if kind == "delete":
            start, end = max(0, start - 1), end + 1
        if kind != "equal":
            lines.update(line for line, _ in new[start:end])
    return lines


@functools.cache
def of_module(path: str, text: bytes, base: Roots) -> frozenset[int]:
    """The module's changed lines. A file that the base's package lacks is new as a whole."""
    package, _, within = path.partition("/")
    theirs = PathFinder.find_spec(package.removesuffix(".py"), list(base))
    if theirs is None:  # there is no base, or both get it from some other finder
        return frozenset()
    places = theirs.submodule_search_locations or [str(theirs.origin)]
    files = (Path(place, within) for place in places)
    before = next((file.read_bytes() for file in files if file.is_file()), b"")
    return frozenset(between(before, text))
