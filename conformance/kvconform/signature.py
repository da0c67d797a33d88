"""What makes one finding distinct from another."""

from collections.abc import Collection

from pydantic import BaseModel

from kvconform.actions import Abort, Action, Step
from kvconform.cases.format import Case
from kvconform.rules.checker import Place, Violation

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


def features(case: Case) -> frozenset[str]:
    found = {key for key in _FEATURES if case.setup.get(key)}
    found |= {action.name for action in case.actions if action.name in ("flush", "shutdown")}
    found |= {key for key in ("blocks_per_chunk", "ranks") if case.setup.get(key, 1) > 1}
    groups = case.setup.get("groups", ())
    found |= {kind for kind in ("window", "state") if any(group.get(kind) for group in groups)}
    return frozenset(found)


def without(case: Case, disturbance: str) -> Case:
    actions: list[Action] = []
    for action in case.actions:
        if action.disturbance != disturbance:
            actions.append(action)
        elif isinstance(action, Abort) and action.mid_step:
            actions.append(Step())
    return case.model_copy(update={"actions": tuple(actions)})


class Signature(BaseModel, frozen=True):
    place: Place
    needs: frozenset[str]
    """The disturbances without which the case passes."""
    features: frozenset[str]

    @classmethod
    def of(cls, violation: Violation, case: Case, needs: Collection[str]) -> "Signature":
        return cls(place=violation.place, needs=frozenset(needs), features=features(case))

    def is_met_by(self, other: "Signature") -> bool:
        """Whether `other` is in the same place, and takes at least what this one takes."""
        is_alike = self.needs <= other.needs and self.features <= other.features
        return self.place == other.place and is_alike

    def explains(self, other: "Signature") -> bool:
        alike = (self.place, self.needs) == (other.place, other.needs)
        return alike and self.features <= other.features
