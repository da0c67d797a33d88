"""What makes one finding distinct from another: its place, and the conditions that it needs."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kvconform.cases.actions import REQUEST_OPTIONS, SUITES
from kvconform.cases.format import Case
from kvconform.core.setups import GROUP_KINDS, EngineSetup
from kvconform.rules.checker import AT, Place

_SWITCHES = (
    "async_scheduling",
    "priority",
    "offload_decode",
    "lazy",
    "sync_load",
    "retention",
    "disk_tier",
    "v1_runner",
    "single_decoder",
    "full_graphs",
    "head_major",
    "thread_switches",
    "multimodal",
    "mla",
    "draft_tokens",
    "multi_module_draft",
    "context_parallel",
    "match_unit",
    "indexer_bytes",
    "quantised",
    "kernel_block_size",
)
_CHOICES = ("eviction", "store_trigger")
_COUNTS = ("blocks_per_chunk", "ranks", "kv_heads", "engines", "stages")
_SIZES = ("host_blocks", "spare_blocks")
_KEYS_THAT_GO_WITH = {
    "match_unit": {"state"},
    "context_parallel": {"ranks", "mla"},
    "indexer_bytes": {"mla"},
    "multi_module_draft": {"draft_tokens"},
}
REMOVABLE = (
    *_SWITCHES,
    *_CHOICES,
    *_COUNTS,
    *GROUP_KINDS,
    *REQUEST_OPTIONS,
    *("abort", "external reset", "forced reset"),
    *("fail_load", "fail_store", "evict", "damage", "restart", "kill"),
    *("pause", "sleep", "stall", "disconnect"),
)
"""All that `without` can take out of a case, but for pressure."""


def injected_faults(case: Case) -> frozenset[str]:
    """The kinds of fault and abort in a case. A failure that needs one is a different bug from a
    failure in the same place that does not."""
    return frozenset(fault for action in case.actions for fault in action.injected_faults)


def features_of(setup: Mapping[str, Any]) -> frozenset[str]:
    defaults = {key: EngineSetup.model_fields[key].default for key in (*_CHOICES, *_COUNTS)}
    found = {key for key in _SWITCHES if setup.get(key)}
    found |= {key for key, default in defaults.items() if setup.get(key, default) != default}
    groups = setup.get("groups", ())
    found |= {kind for kind in GROUP_KINDS if any(group.get(kind) for group in groups)}
    return frozenset(found)


def features(case: Case) -> frozenset[str]:
    calls = {action.name for action in case.actions if action.name in ("flush", "shutdown")}
    return features_of(case.setup) | calls


def removable_in(case: Case) -> frozenset[str]:
    """All that `leave_out` could take out of a case."""
    options = {key for a in case.actions for key in a.arguments() if key in REQUEST_OPTIONS}
    return features_of(case.setup) | injected_faults(case) | options


def pressure(case: Case) -> frozenset[str]:
    """The pools that are smaller than the default, which has room for all that most cases do."""
    if SUITES[case.suite].setup is not EngineSetup:
        return frozenset()
    ample = {key: EngineSetup.model_fields[key].default for key in _SIZES}
    return frozenset(key for key, size in ample.items() if case.setup.get(key, size) < size)


def setup_without(setup: dict[str, Any], conditions: Iterable[str]) -> dict[str, Any]:
    dropped = {*conditions}
    dropped |= {key for key, owners in _KEYS_THAT_GO_WITH.items() if owners & dropped}
    setup = {key: value for key, value in setup.items() if key not in dropped}
    if "groups" in setup:
        setup["groups"] = [
            {k: v for k, v in g.items() if k not in dropped} for g in setup["groups"]
        ]
    return setup


def without(case: Case, conditions: Iterable[str]) -> Case | None:
    """The case without these faults, features or pressure, unless that leaves it invalid."""
    dropped = {*conditions}
    actions = filter(None, (action.without(dropped) for action in case.actions))
    setup = setup_without(case.setup, dropped)
    try:
        SUITES[case.suite].setup(**setup)
    except ValidationError:
        return None
    return case.model_copy(update={"setup": setup, "actions": tuple(actions)})


def kind_of(detail: str) -> str:
    return detail.partition(AT)[0]


def are_alike(one: Place, other: Place) -> bool:
    """Whether one case fails in the same way on two versions of the code. A function or what it
    calls may have been renamed, or its file moved."""
    (rule, where, detail), (other_rule, other_where, other_detail) = one, other
    if rule != other_rule or kind_of(detail) != kind_of(other_detail):
        return False
    file_or_function = zip(where.rsplit(":", 1), other_where.rsplit(":", 1), strict=False)
    return where == other_where or (
        detail == other_detail and any(mine == theirs for mine, theirs in file_or_function)
    )


class Signature(BaseModel, frozen=True):
    place: Place
    needs: frozenset[str]
    """Injected faults."""
    features: frozenset[str]
    pressure: frozenset[str] = frozenset()

    @classmethod
    def of(cls, place: Place, case: Case) -> "Signature":
        """With all the conditions that are in the case."""
        return cls(
            place=place,
            needs=injected_faults(case),
            features=features(case),
            pressure=pressure(case),
        )

    @property
    def conditions(self) -> frozenset[str]:
        return self.needs | self.features | self.pressure

    def is_met_by(self, other: "Signature") -> bool:
        """Whether `other` is in the same place, and takes at least what this one takes."""
        return self.place == other.place and self.conditions <= other.conditions

    def explains(self, other: "Signature") -> bool:
        return self.is_met_by(other) and self.needs == other.needs
