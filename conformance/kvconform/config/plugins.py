"""Finds subjects, devices and releases by entry point, so that the suite imports none of them."""

import dataclasses
import pkgutil
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from kvconform.cases.signature import REMOVABLE
from kvconform.config.capabilities import Capabilities, require_that_it_can_be_judged
from kvconform.config.deployment import Deployment
from kvconform.config.model_shape import ModelShape
from kvconform.core.errors import UsageError, describe
from kvconform.core.features import Trait, capabilities_with
from kvconform.core.losses import RENAMED
from kvconform.core.validation import suggestion
from kvconform.protocols import Subject
from kvconform.rules import user_checks

_LOSSY_HEAD_SIZE = 64  # a number for each bit of a fingerprint


def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"kvconform.{kind}")}


def import_paths(subject: str, release: str | None, stack: str = "") -> list[Path]:
    """The folders from which the release is imported. Fetches it if it is not cached."""
    releases = installed("releases")
    find = releases.get(stack or subject.partition(":")[0], releases["vllm"]).load()
    return list(find(release, subject))


def names_a_module(subject: str) -> bool:
    return subject.partition(":")[0] not in installed("subjects")


def resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot load {name}: {describe(error)}") from None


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
        factory = resolve(name)
        try:
            subject = factory()
        except Exception as error:
            raise UsageError(f"cannot load {name}: {describe(error)}") from None
    if not isinstance(subject, Subject):
        raise UsageError(f"{name} returned {type(subject).__name__}, not a kvconform Subject")
    return subject


class SubjectChoice(BaseModel):
    """A subject, with what the settings add to it."""

    name: str
    kv_transfer_config: dict[str, Any] | None = None
    claims: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    reset_hook: str | None = None
    fault_hook: str | None = None
    model: ModelShape = ModelShape()
    deployment: Deployment | None = None
    has_services: bool = False
    own_ports: tuple[int, ...] = ()
    """Those that the run chose, or on which a service of its own is ready."""
    scratch_store: bool = False
    capabilities: Capabilities = Capabilities()
    lossy: bool = False
    leave_out: tuple[str, ...] = ()
    twins: dict[str, str] = {}
    renamed: dict[str, str] = {}
    pinned: dict[str, Any] = {}

    def load(self) -> Subject:
        RENAMED.update(self.renamed)
        subject = load_subject(self.name, self.kv_transfer_config)
        subject = self.capabilities.added_to(subject, resolve)
        subject = (self.deployment or self.model).applied_to(subject)
        for claim in self.claims:
            require_that_it_can_be_judged(claim, subject)
        checks = {check.__name__: check for check in subject.checks}
        own = user_checks.validated(checks | {name: resolve(name) for name in self.checks})
        claims = (*subject.claims, *self.claims, *(check.name for check in own))
        changes: dict[str, Any] = {"claims": claims, "checks": own}
        if names_a_module(self.name):
            changes["modules"] = (self.name.partition(":")[0], *subject.modules)
        if self.reset_hook:
            changes["reset"] = resolve(self.reset_hook)
        changes["capabilities"] = capabilities = {*subject.capabilities}
        if self.fault_hook:
            changes["fail_loads"] = resolve(self.fault_hook)
            capabilities.add("load-failure")
        if self.has_services:  # what they hold cannot be put back to the moment of a kill
            capabilities.discard("kill")
        capabilities -= {each for each in capabilities if each in self.leave_out} - {*REMOVABLE}
        changes["scratch_store"] = self.scratch_store
        if self.lossy:
            capabilities -= capabilities_with(Trait.HAS_INTEGERS)
        shape = {"head_size": _LOSSY_HEAD_SIZE} if self.lossy else {}
        changes["is_lossy"] = self.lossy or subject.is_lossy
        changes["space"] = dataclasses.replace(
            subject.space,
            fixed={**shape, **subject.space.fixed},
            left_out=subject.space.off.union(self.leave_out),
            pinned={**subject.space.pinned, **self.pinned},
        )
        if "queue" in self.leave_out:
            changes["queue"] = None
        if self.leave_out:
            note = f"the settings leave out {', '.join(self.leave_out)}"
            changes["notes"] = (*subject.notes, note)
        if self.pinned:
            pins = ", ".join(f"{key} = {value}" for key, value in self.pinned.items())
            changes["notes"] = (*changes.get("notes", subject.notes), f"the search has only {pins}")
        return dataclasses.replace(subject, **changes)
