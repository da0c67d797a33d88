"""What the supervisor and its child say to each other, one JSON object a line."""

from collections import Counter
from typing import Any

from pydantic import BaseModel, Field

from kvconform.cases.format import Case
from kvconform.rules.checker import Violation

_FEATURES = ("async_scheduling", "priority", "offload_decode", "lazy", "sync_load", "retention")
_EVERYDAY_ACTIONS = ("submit", "step", "hold", "release", "store", "load", "poll", "forward")


class Signature(BaseModel, frozen=True):
    """What makes a finding distinct: its rule, its place, and the features that it needs."""

    rule: str
    where: str
    features: frozenset[str]

    @classmethod
    def of(cls, violation: Violation, case: Case) -> "Signature":
        features = {key for key in _FEATURES if case.setup.get(key)}
        features |= {a.name for a in case.actions if a.name not in _EVERYDAY_ACTIONS}
        if case.setup.get("blocks_per_chunk", 1) > 1:
            features.add("blocks_per_chunk")
        if any(group.get("window") for group in case.setup.get("groups", ())):
            features.add("window")
        return cls(rule=violation.rule, where=violation.where, features=frozenset(features))

    def explains(self, other: "Signature") -> bool:
        same_place = (self.rule, self.where) == (other.rule, other.where)
        return same_place and self.features <= other.features


class Search(BaseModel):
    suite: str
    strategy: str
    seed: int
    seconds: float | None = None
    examples: int | None = None
    known: list[Signature]


class Job(BaseModel):
    """Load a subject, and then replay, search or call if asked to."""

    subject: str
    kv_transfer_config: dict[str, Any] | None
    replay: dict[str, Any] | None = None
    search: Search | None = None
    call: tuple[str, Any] | None = None
    """A `module:function` of kvconform's own, to be given the interpreter and this argument."""


class SubjectInfo(BaseModel):
    name: str
    vllm_version: str | None
    suites: list[str]
    capabilities: list[str]
    claims: list[str]
    import_roots: list[str]
    device: dict[str, str]
    detects_races: bool


class Found(BaseModel):
    violation: Violation
    case: dict[str, Any]
    after_seconds: float = 0.0


class Tally(BaseModel):
    """The sums of one job so far."""

    stats: Counter[str] = Field(default_factory=Counter)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    exercised: set[str] = Field(default_factory=set)
    refusals: Counter[str] = Field(default_factory=Counter)
    unjudged: set[str] = Field(default_factory=set)
    unapplied: list[str] = Field(default_factory=list)


class Message(BaseModel):
    subject: SubjectInfo | None = None
    tally: Tally | None = None
    reducing: Found | None = None
    """A finding that is being reduced, in case the run is stopped before `found` follows."""
    found: Found | None = None
    returned: Any = None
    usage_error: str | None = None
    harness_error: str | None = None
    done: bool = False
