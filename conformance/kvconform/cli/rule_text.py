"""What `kvconform rules` prints."""

import textwrap

from kvconform.core.errors import UsageError
from kvconform.core.validation import suggestion
from kvconform.rules import RULES, Checker
from kvconform.rules.checker import WARNINGS
from kvconform.rules.examples import examples

_INDENT = "    "


def _statement(rule: type[Checker]) -> str:
    remark = "; a warning unless claimed or --strict" * (rule.consequence in WARNINGS)
    remark = "; checked only if claimed" if rule.only_if_claimed else remark
    statement = textwrap.indent(textwrap.fill(rule.statement(), 96), _INDENT)
    return f"{rule.name} ({rule.consequence}{remark})\n{statement}"


def listing() -> str:
    return "\n".join(map(_statement, RULES.values()))


def explanation(name: str) -> str:
    if name not in RULES:
        raise UsageError(f"there is no rule {name!r}; {suggestion(name, RULES)}")
    parts = [_statement(RULES[name]), f"The check needs {RULES[name].requires.description}."]
    if example := examples().get(name):
        parts += [
            f"Hooks: {example.hooks}",
            f"Wrong:\n{textwrap.indent(example.wrong, _INDENT)}",
            f"Right:\n{textwrap.indent(example.right, _INDENT)}",
        ]
    return "\n\n".join(parts)
