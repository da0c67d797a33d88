"""What makes one finding distinct from another: its place, and the conditions that it needs.

Every test for "the same failure" is here. On one subject, two violations are the same if their
places are equal. `same_across_versions` and `same_across_connectors` loosen that, and
`Signature.subsumes` adds the conditions.
"""

from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from kvconform.cases.actions import FAULTS, REQUEST_OPTIONS, SUITES
from kvconform.cases.format import Case
from kvconform.core.features import CONDITIONS, FEATURES, features_of, setup_without
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import AT, Place, Violation

_SIZES = ("host_blocks", "spare_blocks")
REMOVABLE = (*CONDITIONS, *REQUEST_OPTIONS, *FAULTS)
"""The features and faults that have a name in `leave_out`."""
# Every case has these. Steps follow its last action in any case.
_NO_CONDITIONS = {"submit", "step", "step.times", "forward"}

_FEATURE_OF_CAPABILITY = {
    **{feature.capability: feature.name for feature in FEATURES.values()},
    "prefill-decode": "prefill-decode",  # the features that need it are only a part of it
    "load-failure": "fail_load",
    "sync-load-failure": "fail_load",
    "external-reset": "external reset",
    "streaming": "streams",
}


def feature_of(capability: str) -> str:
    """The capability's name in `leave_out`."""
    return _FEATURE_OF_CAPABILITY.get(capability, capability)


def injected_faults(case: Case) -> frozenset[str]:
    """The kinds of fault and abort in a case. A failure that needs one is a different bug from a
    failure in the same place that does not."""
    return frozenset(fault for action in case.actions for fault in action.injected_faults)


def features(case: Case) -> frozenset[str]:
    calls = {action.name for action in case.actions if action.name in ("flush", "shutdown")}
    return removable_in(case) - injected_faults(case) | calls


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


def departures(case: Case) -> frozenset[str]:
    """Every set-up key, action and argument in which a case departs from the defaults."""
    setup = SUITES[case.suite].setup(**case.setup).model_dump(exclude_defaults=True)
    groups = setup.pop("groups", ())
    found = {*setup, *(key for group in groups for key in group), *["groups"] * (len(groups) > 1)}
    found.update(name for action in case.actions for name in (action.kind, *action.departures))
    return frozenset(found - _NO_CONDITIONS)


def without(case: Case, conditions: Iterable[str]) -> Case | None:
    """The case without these conditions, unless that leaves it invalid."""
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


def same_across_versions(one: Place, other: Place) -> bool:
    """Whether one case fails in the same way on two versions of the code. A function or what it
    calls may have been renamed, or its file moved."""
    (rule, where, detail), (other_rule, other_where, other_detail) = one, other
    if rule != other_rule or kind_of(detail) != kind_of(other_detail):
        return False
    file_or_function = zip(where.rsplit(":", 1), other_where.rsplit(":", 1), strict=False)
    return where == other_where or (
        detail == other_detail and any(mine == theirs for mine, theirs in file_or_function)
    )


def same_across_connectors(one: Violation, other: Violation) -> bool:
    """Whether two connectors fail alike. The detail of wrong bytes names each one's own copies."""
    is_same_kind = one.consequence == "corruption" or kind_of(one.detail) == kind_of(other.detail)
    return one.rule == other.rule and is_same_kind


class Signature(BaseModel, frozen=True):
    place: Place
    needs: frozenset[str]
    """Injected faults."""
    features: frozenset[str]
    pressure: frozenset[str] = frozenset()
    workload: frozenset[str] = frozenset()
    """All other departures from the defaults, such as sizes, holds and lengths."""

    @classmethod
    def of(cls, place: Place, case: Case) -> "Signature":
        """The signature that has all of the case's conditions."""
        named = cls(
            place=place,
            needs=injected_faults(case),
            features=features(case),
            pressure=pressure(case),
        )
        return named.model_copy(update={"workload": departures(case) - named.conditions})

    @property
    def outline(self) -> "Signature":
        """The signature without its workload. It can tell findings apart, but must not excuse
        one."""
        return self.model_copy(update={"workload": frozenset()})

    @property
    def conditions(self) -> frozenset[str]:
        return self.needs | self.features | self.pressure | self.workload

    def with_only(self, conditions: Iterable[str]) -> "Signature":
        kept = frozenset(conditions)
        return Signature(
            place=self.place,
            needs=self.needs & kept,
            features=self.features & kept,
            pressure=self.pressure & kept,
            workload=self.workload & kept,
        )

    def subsumes(self, other: "Signature") -> bool:
        """Whether `other` is in the same place, and has at least these conditions."""
        return self.place == other.place and self.conditions <= other.conditions

    def explains(self, other: "Signature") -> bool:
        """Whether it subsumes `other`, and `other` has no additional fault."""
        return self.subsumes(other) and self.needs == other.needs
