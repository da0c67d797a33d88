"""Writes a first `kvconform.toml`."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvconform.config.settings import Settings, preset_of
from kvconform.core.errors import UsageError

_OPTIONAL = """
# {tmp} in the config is an empty folder, and {port} a free port on 127.0.0.1.

# Waste and delay are warnings, unless you claim the rule. `kvconform rules` lists them.
# claims = ["prompt-release"]

# reset_hook = "my_package.testing:empty_the_store"   # called before each example
# fault_hook = "my_package.testing:fail_loads"        # called with True, and later with False

# [model]                      # only if your connector needs a particular shape
# config = "path/to/config.json"
# block_size = 16

# [[service]]                  # started once for each worker, and always stopped
# command = "my-server --host 127.0.0.1 --port {port}"
# timeout = 60
"""
_SKIPPED_FOLDERS = {"tests", "test", "build", "site-packages", "node_modules"}


def _source_files(folder: Path) -> Iterator[Path]:
    yield from sorted(folder.glob("*.py"))
    for inner in sorted(folder.iterdir()):
        is_code = inner.name.isidentifier() and inner.name not in _SKIPPED_FOLDERS
        if is_code and inner.is_dir() and not inner.is_symlink():
            yield from _source_files(inner)


def _connectors_in(folder: Path) -> Iterator[dict[str, Any]]:
    """Finds the subclasses of vLLM's connectors, by parsing the files without importing them."""
    for path in _source_files(folder):
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError, OSError):
            continue
        module = ".".join(path.relative_to(folder).with_suffix("").parts)
        for node in tree.body:
            bases = map(ast.unparse, node.bases) if isinstance(node, ast.ClassDef) else ()
            if any(base.endswith(("KVConnectorBase_V1", "Connector")) for base in bases):
                yield {
                    "kv_connector": node.name,  # type: ignore[attr-defined]
                    "kv_connector_module_path": module.removeprefix("src.").removesuffix(
                        ".__init__"
                    ),
                    "kv_role": "kv_both",
                }


def _string(text: str, as_a_block: bool = False) -> str:
    # JSON's escapes are also TOML's, and its own text is easier to edit without them.
    can_be_literal = (as_a_block or "\n" in text) and "'''" not in text and "\x7f" not in text
    return f"'''\n{text}\n'''" if can_be_literal else json.dumps(text, ensure_ascii=False)


def _subject_lines(folder: Path, flags: Settings) -> str:
    if flags.serve:
        lines = "\n".join(line.without_credentials() for line in flags.serve)
        return (
            f"# As it stands in your script; two for a P/D pair.\nserve = {_string(lines, True)}\n"
        )
    if flags.kv_transfer_config is None and flags.subject:
        preset = preset_of(flags)
        if preset:
            return preset.read_text(encoding="utf-8").removeprefix("format = 1\n")
        return f"subject = {_string(flags.subject)}\n{_OPTIONAL}"
    found = [flags.kv_transfer_config] if flags.kv_transfer_config else [*_connectors_in(folder)]
    advice = "# What you give `vllm serve` as --kv-transfer-config.\n"
    if len(found) > 1:
        others = ", ".join(config["kv_connector"] for config in found[1:])
        advice += f"# Also in this folder: {others}.\n"
    if not found:
        advice += "# No connector was found in this folder, so put your own names here.\n"
        found = [{"kv_connector": "MyConnector", "kv_connector_module_path": "my_connector"}]
    config = json.dumps(found[0], indent=2, ensure_ascii=False)
    return f"{advice}kv_transfer_config = {_string(config)}\n{_OPTIONAL}"


def write_settings(folder: Path, flags: Settings, force: bool) -> Path:
    path = folder / "kvconform.toml"
    if path.exists() and not force:
        raise UsageError(f"{path.name} exists; give --force to replace it")
    flags.subject_name  # noqa: B018 (refuses a config that names no connector)
    release = f"vllm = {_string(flags.vllm)}" if flags.vllm else '# vllm = "0.36.0"'
    heading = f"format = 1\n{release}   # or a folder; without this key, the installed vLLM\n\n"
    try:
        path.write_text(heading + _subject_lines(folder, flags), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    return path
