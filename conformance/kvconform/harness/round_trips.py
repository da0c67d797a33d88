"""Proves, feature by feature, that the harness and this vLLM still work together.

Each feature has one small case, which the reference connector passes on every supported release.
If it does not pass here, a finding with that feature would say nothing about the subject. So the
feature is lost: it is left out of the run, and the run cannot pass.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from kvconform.cases.format import Case
from kvconform.cases.signature import removable_in
from kvconform.core.features import CONDITIONS, FEATURES, Keys
from kvconform.core.losses import Loss, shortened
from kvconform.harness.interpreter import Interpreter, Journal
from kvconform.harness.outcome import Outcome
from kvconform.harness.support import setup_or_why_not


class RoundTrip(NamedTuple):
    feature: str | None
    """What is lost if it fails. None stands for everything."""
    case: Case


def _submit(request: str = "A", **arguments: Any) -> dict[str, Any]:
    return {"submit": {"request": request, "tokens": 10, "max_tokens": 2} | arguments}


def _steps(times: int) -> dict[str, Any]:
    return {"step": {"times": times}}


def _trip(feature: str | None, *actions: Any, **setup: Any) -> RoundTrip:
    """The audit of the case drops its prompts from the device, and asks for them again."""
    data = {"format": 1, "suite": "lifecycle", "setup": setup, "actions": actions or [_submit()]}
    return RoundTrip(feature, Case.model_validate(data))


def _with_features(options: Mapping[str, Sequence[Any]], *names: str) -> Iterator[RoundTrip]:
    """The round trip of the first feature beside the others, if the reference connector has it."""
    setup: Keys = {}
    for name in names:
        setup = FEATURES[name].added_to(setup, itemgetter(0), options)
    if (feature := FEATURES[names[0]]).is_on(setup):
        yield _trip(feature.name, _submit(**{"max_tokens": 4, **(feature.request or {})}), **setup)


_RUNNING = _submit(max_tokens=4), _steps(2)
_STORED = _submit(), _steps(6), "reset"
_FAILED_LOAD = *_STORED, "fail_load", _submit("B", prefix="A"), _steps(4)
# The second of each changes how vLLM runs the first.
_COMBINED = (("retention", "window"), ("draft_tokens", "state"))

_OF_ACTIONS = (
    _trip(None),
    # The second request is preempted.
    _trip(
        None, *(_submit(n, tokens=7, max_tokens=4) for n in "AB"), spare_blocks=0, max_model_len=16
    ),
    _trip("salt", _submit(salt="x"), _steps(3), _submit("B", prefix="A", salt="y")),
    _trip("adapter", _submit(adapter="x"), _steps(3), _submit("B", prefix="A", adapter="y")),
    _trip("skips_cache", *_STORED, _submit("B", prefix="A", skips_cache=True)),
    _trip("stops", _submit(stops=True)),
    _trip("streams", _submit(streams=True), _steps(3), {"append": {"request": "A", "tokens": 5}}),
    _trip(
        "abort",
        _submit("B", max_tokens=4),
        *_RUNNING,
        {"abort": {"request": "A", "mid_step": True}},
        {"abort": {"request": "B", "error": True}},
    ),
    _trip("forced reset", *_RUNNING, {"reset": {"running": True}}),
    _trip("external reset", *_STORED, {"reset": {"external": True}}, _submit("B", prefix="A")),
    _trip("fail_load", *_FAILED_LOAD),
    _trip("pause", *_RUNNING, "pause", _steps(3), "resume"),
    _trip("sleep", *_RUNNING, "sleep", _steps(3), "resume"),
)


def _why_it_failed(outcome: Outcome) -> str | None:
    if outcome.misfit:
        return outcome.misfit
    errors = [violation for violation in outcome.violations if not violation.is_warning]
    if outcome.inconclusive:
        lines = outcome.inconclusive.splitlines()
        cause = " ".join(dict.fromkeys([lines[0], lines[-1]]))  # without a traceback
    elif errors:
        cause = f"{errors[0].rule} broke in {errors[0].where}: {errors[0].message}"
    elif outcome.refusal:
        cause = f"the engine refused to start: {outcome.refusal}"
    elif outcome.unapplied or not outcome.stats["loads"]:
        cause = next(iter(outcome.unapplied), "nothing was loaded")
    else:
        return None
    return f"a round trip on the reference connector failed: {shortened(cause)}"


@dataclasses.dataclass
class _SignsOfLife:
    """A journal that keeps no case, so that a death or a hang is no finding against the subject."""

    journal: Journal

    def alive(self, *news: Any) -> None:
        self.journal.alive()

    def forget(self, *news: Any) -> None:
        self.journal.forget()

    begin, action = forget, alive


class RoundTrips:
    """For one process, and so for one vLLM. Each is run once, when it is first needed."""

    def __init__(self) -> None:
        self._losses: dict[tuple[str, str], Loss | None] = {}

    def run(
        self, interpreter: Interpreter, among: Collection[str]
    ) -> dict[str | None, Loss | None]:
        """Runs the round trips that use only these features, and says which features are lost."""
        results: dict[str | None, Loss | None] = {}
        if not (control := interpreter.subject.control):
            return results
        journal = _SignsOfLife(interpreter.journal)
        reference = dataclasses.replace(interpreter, subject=control(), journal=journal)
        for feature, case in _among(reference, among):
            # A feature that is lost already would fail every round trip that it is in.
            if any(results.get(other) for other in (None, *removable_in(case))):
                continue
            if (key := (interpreter.worker, case.content)) not in self._losses:
                cause = _why_it_failed(outcome := reference.run(case))
                self._losses[key] = Loss(feature, cause, bool(outcome.misfit)) if cause else None
            results[feature] = self._losses[key]
        return results


def _among(reference: Interpreter, features: Collection[str]) -> Iterator[RoundTrip]:
    """The simplest come first. A release that is too old for a feature has no round trip for it."""
    trips = list(_OF_ACTIONS)
    for names in (*zip(CONDITIONS), *_COMBINED):
        trips += _with_features(reference.subject.options, *names)
    for trip in sorted(trips, key=lambda trip: len(removable_in(trip.case))):
        is_wanted = removable_in(trip.case) <= set(features)
        if is_wanted and not setup_or_why_not(reference.subject, trip.case)[1]:
            yield trip
