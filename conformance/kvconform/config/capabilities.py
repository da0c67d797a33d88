"""The `[capabilities]` table of the settings: what a connector has that its hooks do not show."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from kvconform.core.errors import UsageError
from kvconform.core.setups import EngineSetup, Strict
from kvconform.protocols import Capability, Subject
from kvconform.rules import RULES

Hook = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


class HostTier(Strict):
    """It copies whole blocks to host memory as they are computed, and evicts the least recent."""

    size_key: str
    """In `kv_connector_extra_config`. Each set-up puts its own `host_blocks` there."""
    unit: Literal["bytes", "blocks"] = "bytes"

    def size(self, setup: EngineSetup) -> dict[str, int]:
        block = setup.block_bytes if self.unit == "bytes" else 1
        return {self.size_key: setup.host_blocks * block}


class Capabilities(Strict):
    host_tier: HostTier | None = None
    queue: Hook | None = None
    prefill_decode: bool = False

    def added_to(self, subject: Subject, resolve: Callable[[str], Any]) -> Subject:
        if self.host_tier:
            tiered: set[Capability] = {*subject.capabilities, "host-tier"}
            subject = dataclasses.replace(
                subject,
                capabilities=tiered - {"engines"},  # the rules know of one tier
                host_tier_size=self.host_tier.size,
            )
        if self.queue:
            subject = dataclasses.replace(subject, queue=resolve(self.queue))
        return subject.as_a_pair() if self.prefill_decode else subject


def require_that_it_can_be_judged(claim: str, subject: Subject) -> None:
    has = {"host_tier": "host-tier" in subject.capabilities, "queue": subject.queue}
    description, key = RULES[claim].requires
    if key and not has[key]:
        raise UsageError(
            f"claims: {claim} cannot be judged without {description}; "
            f"declare `{key}` under [capabilities], or drop the claim"
        )
