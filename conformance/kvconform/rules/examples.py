"""Reads `examples.toml`, which has each rule's hooks and a wrong and a right snippet."""

import functools
import tomllib
from pathlib import Path
from typing import NamedTuple


class RuleExample(NamedTuple):
    hooks: str
    wrong: str
    right: str

    @property
    def names_a_hook(self) -> bool:
        """Whether particular hooks are named. Any of a connector's code can break some rules."""
        return "`" in self.hooks


@functools.cache
def examples() -> dict[str, RuleExample]:
    text = Path(__file__).with_suffix(".toml").read_text("utf-8")
    return {rule: RuleExample(**entry) for rule, entry in tomllib.loads(text).items()}
