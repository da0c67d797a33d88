"""Finds subjects, devices and releases by entry point, so that the suite imports none of them."""

import importlib
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from kvconform.errors import UsageError
from kvconform.protocols import Subject
from kvconform.validation import suggestion


def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"kvconform.{kind}")}


def names_a_module(subject: str) -> bool:
    return subject.partition(":")[0] not in installed("subjects")


def load_subject(name: str, kv_transfer_config: dict[str, Any] | None) -> Subject:
    """Imports the code under test, so it is for the child process only."""
    family, _, member = name.partition(":")
    families = installed("subjects")
    if family in families:
        subject = families[family].load()(member, kv_transfer_config)
    elif not member:
        hint = suggestion(name, [*families, "package.module:factory"])
        raise UsageError(f"unknown subject {name!r}; {hint}")
    else:
        try:
            subject = getattr(importlib.import_module(family), member)()
        except Exception as error:
            raise UsageError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not isinstance(subject, Subject):
        raise UsageError(f"{name} returned {type(subject).__name__}, not a kvconform Subject")
    return subject
