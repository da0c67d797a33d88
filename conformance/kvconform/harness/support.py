"""Whether a subject supports a set-up, and what an error at its start-up means."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.core import source
from kvconform.core.features import (
    FEATURES,
    OPTIONS,
    Trait,
    capabilities_for,
    capabilities_with,
    conflicts_in,
)
from kvconform.core.setups import LOSSY_NUMBERS, EngineSetup, RingSetup, Strict
from kvconform.protocols import Subject


def resolve_setup(subject: Subject, suite: str, given: Mapping[str, Any]) -> Strict:
    vocabulary = SUITES[suite]
    if vocabulary.setup is not EngineSetup:
        return vocabulary.setup(**given)
    return EngineSetup(**subject.space.defaults_with(subject.options) | dict(given))


def _missing_support(subject: Subject, suite: str, setup: Strict) -> str | None:
    if getattr(subject, SUITES[suite].drives) is None:
        return f"it has no {SUITES[suite].drives}"
    needs = capabilities_for(setup) if isinstance(setup, EngineSetup) else set()
    needs |= setup.capabilities if isinstance(setup, RingSetup) else set()
    for capability in sorted(needs - set(subject.capabilities)):
        return f"it lacks the capability {capability}"
    if not isinstance(setup, EngineSetup):
        return None
    if setup.prefill_engine and "prefill-decode" not in subject.capabilities:
        return "it is not a pair of a prefill and a decode engine"
    if subject.is_lossy and needs & capabilities_with(Trait.HAS_INTEGERS):
        return "lossy needs a cache of floating-point numbers"
    if (model := subject.space.model) and not model.has_the_groups_of(setup):
        return "the settings' model has other cache groups"
    if subject.is_lossy and setup.cached_head_size * (1 if setup.mla else 2) % LOSSY_NUMBERS:
        return f"lossy needs a multiple of {LOSSY_NUMBERS} numbers for a head's key and value"
    for key in OPTIONS:
        values = subject.options.get(key, [EngineSetup.model_fields[key].default])
        if len(values) == 1 and getattr(setup, key) != values[0]:
            return f"it has no option that sets {key}: {getattr(setup, key)}"
    return next(conflicts_in(setup), None)


def setup_or_why_not(subject: Subject, case: Case) -> tuple[Strict, str | None]:
    try:
        setup = resolve_setup(subject, case.suite, case.setup)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        return SUITES[case.suite].setup(), f"it does not go with the settings' model: {cause}"
    return setup, _missing_support(subject, case.suite, setup)


def is_refusal(error: Exception, setup: Strict) -> bool:
    """Whether an error at start-up is the subject's way to say that it does not take a set-up."""
    # Only a subject that has declared that it takes such models is given one. An assertion with
    # no message then tells its user nothing, and is a crash.
    is_bare = isinstance(error, AssertionError) and not error.args
    if is_bare and isinstance(setup, EngineSetup):
        needs, declared = capabilities_for(setup), capabilities_with(Trait.DECLARED)
        for feature in FEATURES.values():
            if feature.capability in needs & declared:
                declared.update(FEATURES[name].capability or "" for name in feature.requires)
        if needs and needs <= declared:  # or it may be about one of the others
            return False
    says_no = isinstance(error, ValueError | NotImplementedError | AssertionError)
    is_deliberate = says_no and source.is_deliberate(error)
    return isinstance(error, ValidationError) or is_deliberate or _is_vague(error)


def refusal_of_a_peer(
    logged: Iterable[BaseException], setup: EngineSetup | None
) -> Exception | None:
    """The error with which one engine of a pair has said that the other's layout does not fit."""
    if setup and setup.has_unequal_engines:
        specific = (e for e in logged if isinstance(e, Exception) and e.args and not _is_vague(e))
        return next((error for error in specific if is_refusal(error, setup)), None)
    return None


def _is_vague(error: Exception) -> bool:
    return type(error) in (RuntimeError, Exception) and source.is_deliberate(error)


def may_be_the_machines_fault(error: Exception, subject: Subject) -> bool:
    """A server that is down or a package that is missing, or what may be either. A subject that
    keeps no state has no server."""
    is_vague = subject.keeps_state and _is_vague(error)
    cause = error.__cause__ or error.__context__
    return is_vague or any(isinstance(e, OSError | ImportError) for e in (error, cause))
