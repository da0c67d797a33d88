"""Rewrites a bundled case for the model or the deployment that the settings name."""

from collections.abc import Collection, Iterator
from typing import Any

from kvconform.cases.actions import MAX_TIMES, SUITES, Step
from kvconform.cases.format import Case
from kvconform.cases.signature import removable_in, without
from kvconform.core.features import OPTIONS, Keys, Trait, having
from kvconform.core.setups import EngineSetup, Group
from kvconform.core.space import ServedModel, Space

_OF_THE_MODEL = {feature.name for feature in having(Trait.ARCHITECTURE)}


def absent_from(space: Space, present: Collection[str]) -> set[str]:
    """The features that no example in this space has, because of its model or its deployment."""
    return {*space.off, *(_OF_THE_MODEL.difference(present) if space.model else ())}


def _groups_like(case_groups: list[Group], model: ServedModel) -> list[dict[str, Any]]:
    """The model's cache groups, one of each kind, with sizes as near to the case's as the model
    allows, since the case's actions were timed for those sizes."""
    size = min(group.block_size for group in case_groups)
    spans = (group.window or group.attention_chunk for group in case_groups)
    blocks = next((max(1, round(span / size)) for span in spans if span), 2)
    groups = {repr(group): group for group in model.shrunk(size, blocks)}.values()
    order = [group.kind for group in case_groups]
    return sorted(groups, key=lambda g: [*order, Group(**g).kind].index(Group(**g).kind))


def with_later_steps(case: Case) -> Case:
    """Adapts a case to asynchronous scheduling, which sees a step's output one step later."""
    actions = (
        Step(times=min(action.times + 2, MAX_TIMES)) if type(action) is Step else action
        for action in case.actions
    )
    return case.model_copy(update={"actions": tuple(actions)})


def adapted(case: Case, space: Space, absent: Collection[str]) -> Iterator[Case]:
    """The forms to try: without what is absent, and with all that the space fixes."""
    if SUITES[case.suite].setup is not EngineSetup or not (space.model or space.off):
        yield case
        return
    setup: Keys = {key: value for key, value in case.setup.items() if key not in absent}
    if space.off:  # each option then has one value, which is its default
        setup = {key: value for key, value in setup.items() if key not in OPTIONS}
    if space.model:
        setup["groups"] = _groups_like(list(EngineSetup(**case.setup).groups), space.model)
    # The case's own shapes and layers give way, and its sizes stay.
    setup = space.with_what_is_always_on(setup | dict(space.fixed))
    if any(group.get("state") for group in setup.get("groups", ())):
        step = max(group["block_size"] for group in setup["groups"]) + setup.get("draft_tokens", 0)
        budget = setup.get("token_budget", EngineSetup().token_budget)
        setup |= {"token_budget": max(step, budget)}
        setup |= {"chunk_limit": max(step, setup["chunk_limit"])} if "chunk_limit" in setup else {}
    stripped = without(case.model_copy(update={"setup": {}}), removable_in(case) & {*absent})
    form = (stripped or case).model_copy(update={"setup": setup})
    yield form
    is_now_later = setup.get("async_scheduling") and not case.setup.get("async_scheduling")
    if is_now_later and (later := with_later_steps(form)) != form:
        yield later
