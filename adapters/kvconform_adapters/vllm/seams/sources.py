"""Reads vLLM's source, for what importing it does not tell."""

import functools
import re
import sys
from pathlib import Path

_CONNECTORS = re.compile("kv_transfer|kv_offload")


@functools.cache
def _files() -> dict[str, Path]:
    """By the name of the module."""
    root = Path(sys.modules["vllm"].__path__[0])
    return {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in root.rglob("*.py")
    }


@functools.cache
def text_of(module: str) -> str:
    return _files()[module].read_text("utf-8")


def connectors_mention(key: str, within: str = "") -> bool:
    """Whether a module of vLLM's connectors has this string, and `within` in its name."""
    modules = (name for name in _files() if _CONNECTORS.search(name) and within in name)
    return any(f'"{key}"' in text_of(module) for module in modules)


def connectors_use(variable: str) -> bool:
    """Whether a module of vLLM's connectors reads this environment variable."""
    modules = (name for name in _files() if _CONNECTORS.search(name))
    return any(re.search(rf"\b{variable}\b", text_of(module)) for module in modules)


def new_home_of(name: str, old_module: str) -> str | None:
    """The module that defines `name`, if only one does, or only one with the old file's name."""
    definition = re.compile(rf"^(?:(?:class|def) {name}\b|{name}(?::.*)? = )", re.MULTILINE)
    homes = [m for m in _files() if name in text_of(m) and definition.search(text_of(m))]
    namesakes = [m for m in homes if m.rpartition(".")[2] == old_module.rpartition(".")[2]]
    return next((found[0] for found in (homes, namesakes) if len(found) == 1), None)
