"""Numbers from the connector's source and config, at which its behaviour may change."""

import ast
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from kvconform.core.space import LONGEST_SEARCHED

# An example takes longer with a larger constant, so one above so many is drawn less often.
_CHEAP_UP_TO, _AIMED_CHEAP_UP_TO = 16, 64
_SMALLEST = 4


@dataclass
class Constants:
    aimed: list[int] = field(default_factory=list)
    """Those in changed or targeted lines."""
    others: list[int] = field(default_factory=list)

    def draw(self, integer: Callable[[int, int], int]) -> int | None:
        """One for an example's sizes and durations, or mostly none."""
        for numbers, one_in, cheap in (
            (self.aimed, 2, _AIMED_CHEAP_UP_TO),
            (self.others, 4, _CHEAP_UP_TO),
        ):
            if numbers and integer(1, one_in) == one_in:
                number = numbers[integer(0, len(numbers) - 1)]
                if integer(1, number) <= cheap:
                    return number
        return None


def in_text(text: str) -> set[int]:
    numbers = map(int, re.findall(r"(?<![\w.])\d{1,4}\b", text))
    return {number for number in numbers if _SMALLEST <= number <= LONGEST_SEARCHED}


def _is_prose(node: ast.AST) -> bool:
    is_a_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_a_docstring or isinstance(node, ast.Raise | ast.JoinedStr)


def _literals(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Constant() | ast.BinOp(left=ast.Constant(), right=ast.Constant()):
            yield node
        case _ if not _is_prose(node):
            for child in ast.iter_child_nodes(node):
                yield from _literals(child)


def _names(node: ast.AST) -> set[str]:
    return {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node)} - {
        "",
        "self",
    }


def in_source(text: bytes, lines: Collection[int] | None = None) -> set[int]:
    """The numbers in a module, or only those in these lines and in the constants that they name."""
    tree = ast.parse(text)
    nodes: list[ast.AST] = [tree]
    if lines is not None:
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        chosen = (s for s in statements if s.lineno in lines and not _is_prose(s))
        nodes = [n for s in chosen for n in ast.iter_child_nodes(s) if isinstance(n, ast.expr)]
        named = set().union(*map(_names, nodes))
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if (
                    _names(target) & named
                ):
                    nodes.append(statement)
    # Compiling folds an expression such as `1 << 7`.
    folded = (
        compile(ast.Expression(each), "", "eval") for node in nodes for each in _literals(node)
    )
    return {number for code in folded for number in in_text(repr(code.co_consts))}
