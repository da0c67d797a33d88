"""What makes one finding distinct from another."""

from collections.abc import Collection

from pydantic import BaseModel

from kvconform.actions import Abort, Action, Step
from kvconform.cases.format import Case
from kvconform.rules.checker import Violation

_FEATURES = (
    "async_scheduling",
    "priority",
    "offload_decode",
    "lazy",
    "sync_load",
    "retention",
    "disk_tier",
    "v1_runner",
    "single_decoder",
    "mla",
    "draft_tokens",
    "multi_module_draft",
    "context_parallel",
    "match_unit",
)


def disturbances(case: Case) -> frozenset[str]:
    """The kinds of fault and abort in a case. A failure that needs one is a different bug from a
    failure in the same place that does not."""
    return frozenset(filter(None, (action.disturbance for action in case.actions)))


def without(case: Case, disturbance: str) -> Case:
    actions: list[Action] = []
    for action in case.actions:
        if action.disturbance != disturbance:
            actions.append(action)
        elif isinstance(action, Abort) and action.mid_step:
            actions.append(Step())
    return case.model_copy(update={"actions": tuple(actions)})


class Signature(BaseModel, frozen=True):
    place: tuple[str, str, str]
    needs: frozenset[str]
    """The disturbances without which the case passes."""
    features: frozenset[str]

    @classmethod
    def of(cls, violation: Violation, case: Case, needs: Collection[str]) -> "Signature":
        features = {key for key in _FEATURES if case.setup.get(key)}
        features |= {a.name for a in case.actions if a.name in ("flush", "shutdown")}
        features |= {key for key in ("blocks_per_chunk", "ranks") if case.setup.get(key, 1) > 1}
        groups = case.setup.get("groups", ())
        features |= {kind for kind in ("window", "state") if any(g.get(kind) for g in groups)}
        return cls(place=violation.place, needs=frozenset(needs), features=frozenset(features))

    def explains(self, other: "Signature") -> bool:
        alike = (self.place, self.needs) == (other.place, other.needs)
        return alike and self.features <= other.features
