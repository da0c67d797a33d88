"""A case may come from a stranger, so what it remembers must never choose code to run."""

import re
from pathlib import Path
from typing import Any

from kvconform.cases.format import Case
from kvconform.config import plugins
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.redaction import without_secrets
from kvconform.core.validation import is_version


def _is_inert(value: Any) -> bool:
    """Whether a connector's config holds only numbers and plain words: no module, file or host."""
    if isinstance(value, dict):
        return all(not re.search("module|path|host", k) and _is_inert(v) for k, v in value.items())
    if isinstance(value, list):
        return all(map(_is_inert, value))
    return not isinstance(value, str) or value.isidentifier()


def untrusted_parts(case: Case) -> dict[str, Any]:
    """What the user's own flags or settings must name too before the case may use it."""
    untrusted = {
        "subject": case.subject and plugins.names_a_module(case.subject),
        "kv_transfer_config": not _is_inert(case.kv_transfer_config),
        "vllm": case.vllm and not is_version(case.vllm),
    }
    return {key: getattr(case, key) for key, is_untrusted in untrusted.items() if is_untrusted}


def _with_the_secrets_of(from_file: Settings, changes: Settings) -> Settings:
    """A case and its replay command have the connector's config without its secrets."""
    whole = from_file.kv_transfer_config
    is_the_same = whole and changes.kv_transfer_config == without_secrets(whole)
    return changes.model_copy(update={"kv_transfer_config": whole}) if is_the_same else changes


def replay_settings(path: Path, case: Case, from_file: Settings, flags: Settings) -> Settings:
    """The settings for a replay. Flags override what the case records, which overrides the file."""
    remembered = {key: getattr(case, key) for key in ("subject", "kv_transfer_config", "vllm")}
    if from_file.serve:  # which says what is tested, and has the variables that it needs
        remembered = {"vllm": case.vllm}
    remembered = {key: value for key, value in remembered.items() if value is not None}
    settings = from_file
    for changes in (Settings(**remembered), flags):
        settings = settings.overridden_by(_with_the_secrets_of(from_file, changes))
    for key, value in untrusted_parts(case).items():
        vouched_for = value in (getattr(from_file, key), getattr(flags, key))
        if getattr(settings, key) == value and not vouched_for:
            raise UsageError(
                f"{path}: {key}: {value} could run code, and only the case names it; "
                f"if you trust it, give it as --{key.replace('_', '-')}"
            )
    return settings
