"""What vLLM makes of a deployment's `vllm serve` lines, and the subject that follows from it."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from kvconform.cases.format import Case
from kvconform.config.model_shape import shaped
from kvconform.core.errors import UsageError
from kvconform.core.features import CONDITIONS, OPTIONS, Keys, features_of
from kvconform.core.space import ServedModel
from kvconform.harness.support import resolve_setup, setup_or_why_not
from kvconform.protocols import Subject

_ALWAYS_VARIED = {"engines", "thread_switches"}
"""No line decides how threads interleave, or whether another server shares its store."""


class Deployment(BaseModel):
    subject: str
    kv_transfer_config: dict[str, Any] | None = None
    env: dict[str, str] = {}
    """The variables of the lines that a connector may read."""
    model: ServedModel | None = None
    ranks: int = 1
    """The line's tensor parallelism, of which the model may have less."""
    keys: Keys = {}
    """The set-up keys that the lines fix. One that depends on another comes after it."""
    always: list[str] = []
    """The features that are on, and whose values scale with the block size."""
    requests_off: list[str] = []
    """The options of a request, and the faults, that this server gives no client access to."""
    ring: Keys = {}
    """The set-up keys of the weight offloader, if the lines have that and no KV connector."""
    kept: list[str] = []
    shrunk: list[str] = []
    left_out: list[str] = []
    """What could bear on the KV cache, but changes neither its layout nor its scheduling."""
    unmodelled: list[str] = []
    """What does change those, and is not in the run. Each makes the run inconclusive."""

    def applied_to(self, subject: Subject) -> Subject:
        unmodelled = list(self.unmodelled)
        if not subject.engine:
            space = replace(subject.space, pinned=self.ring, off=frozenset(self.requests_off))
            return replace(subject, space=space)
        can_share_a_process = "ranks" in subject.capabilities
        try:
            subject = shaped(subject, self.model, {})
        except UsageError as error:
            unmodelled.append(f"the run is not of this model: {error}")
        for key, value in self.keys.items():
            if isinstance(narrower := _with(subject, key, value), Subject):
                subject = narrower
            else:
                unmodelled.append(f"the run is without {key}, which the line has: {narrower}")
        space = replace(subject.space, always=frozenset(self.always))
        options = {key: values[:1] for key, values in subject.options.items()}
        subject = replace(subject, space=space, options=options)
        present = features_of(resolve_setup(subject, "lifecycle", {}).model_dump())
        off = frozenset({*CONDITIONS, *self.requests_off} - present - _ALWAYS_VARIED)
        return replace(
            subject,
            space=replace(space, off=off),
            has_untried_ranks=bool(present & {"ranks", "stages"}) and not can_share_a_process,
            claims=(),  # waste and delay do not make a server unsafe, so they only warn
            unmodelled=[*subject.unmodelled, *unmodelled],
            notes=[*subject.notes, *(f"not modelled: {each}" for each in self.left_out)],
        )


def _with(subject: Subject, key: str, value: Any) -> Subject | str:
    """The subject with this key fixed, or the reason why it cannot be run so."""
    if key in OPTIONS:
        if value not in subject.options.get(key, ()):
            return "the connector or this release does not offer it"
        narrower = replace(subject, options={**subject.options, key: [value]})
    else:
        try:
            narrower = shaped(subject, subject.space.model, {**subject.space.fixed, key: value})
        except UsageError as error:
            return str(error).removeprefix("[model]: ")
    return setup_or_why_not(narrower, Case(format=1, suite="lifecycle", actions=()))[1] or narrower
