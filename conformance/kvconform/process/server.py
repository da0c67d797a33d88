"""Does the jobs that the child is sent: loads subjects, replays cases and searches."""

import dataclasses
import pkgutil
import sys
from collections.abc import Callable

from kvconform.actions import SUITES
from kvconform.cases.format import Case
from kvconform.fitting import Fit, fit, round_trip
from kvconform.interpreter import Interpreter
from kvconform.process.garbage import long_lived
from kvconform.process.journal import JournalWriter
from kvconform.process.messages import Job, Message, SubjectInfo, Tally
from kvconform.protocols import Device, Subject
from kvconform.search import triage
from kvconform.search.campaign import Campaign, count
from kvconform.signature import disturbances

# Run once before a suite's first job. Imports and caches that fill on first use would otherwise
# count as search time, and make a replay differ from the search that found the case.
_WARM_UP = {
    "engine": [{"submit": {"request": "warm-up", "tokens": 9}}],
    "queue": [{"store": {"job": "warm-up"}}],
    "ring": ["forward"],
}
# A hold that a real device had to lift mostly holds on another try, with other streams.
_TRIES_TO_HOLD = 3


class Server:
    def __init__(
        self, device: Device, journal: JournalWriter, send: Callable[[Message], None]
    ) -> None:
        self._device, self._journal, self._send = device, journal, send
        self._warm: set[tuple[str, str]] = set()
        self._loaded: dict[str, Subject] = {}
        self._fitted: dict[str, Fit] = {}
        self._campaign: dict[str, Campaign] = {}

    def serve(self, job: Job) -> None:
        key = job.subject.model_dump_json()
        if key not in self._loaded:
            with long_lived():
                self._loaded[key] = _within_reach_of(self._device, job.subject.load())
        subject = self._loaded[key]
        self._send(Message(subject=_describe(self._fitted.get(key, Fit(subject)), self._device)))
        interpreter = Interpreter(subject, self._device, self._journal)
        if job.fit and subject.engine and subject.keeps_state and key not in self._fitted:
            self._fitted[key] = fit(interpreter)
            self._loaded[key] = self._fitted[key].subject
            self.serve(job)
        elif job.search:
            self._warm_up(interpreter, job.search.suite)
            if job.search.campaign not in self._campaign:
                self._campaign = {job.search.campaign: Campaign(interpreter, self._send)}
            self._campaign[job.search.campaign].take_turn(job.search)
        elif job.replay:
            self._replay(interpreter, Case.model_validate(job.replay))
        elif job.call:
            function, argument = job.call
            self._send(Message(returned=pkgutil.resolve_name(function)(interpreter, argument)))

    def _warm_up(self, interpreter: Interpreter, suite: str) -> None:
        drives = SUITES[suite].drives
        if (interpreter.subject.name, drives) not in self._warm:
            self._warm.add((interpreter.subject.name, drives))
            data = {"format": 1, "suite": suite, "actions": _WARM_UP[drives]}
            with long_lived():
                interpreter.run(Case.model_validate(data))

    def _replay(self, interpreter: Interpreter, case: Case) -> None:
        self._warm_up(interpreter, case.suite)
        for _ in range(_TRIES_TO_HOLD):
            outcome = interpreter.run(case)
            if outcome.failed or not outcome.stats["lifted_holds"]:
                break
        for violation in outcome.violations:
            calmest = triage.without_needless_disturbances(interpreter, case, violation)
            needs = disturbances(calmest)
            found = triage.examine(interpreter, case, violation, needs, outcome.may_vary)
            self._send(Message(found=found))
        tally = Tally(unapplied=outcome.unapplied)
        count(tally, outcome)
        self._send(Message(tally=tally))


def _within_reach_of(device: Device, subject: Subject) -> Subject:
    """Only the simulator can stand for several devices."""
    if device.detects_races:
        return subject
    return dataclasses.replace(subject, capabilities=set(subject.capabilities) - {"ranks"})


def _describe(fitted: Fit, device: Device) -> SubjectInfo:
    subject = fitted.subject
    return SubjectInfo(
        name=subject.name,
        loaded=list(subject.loaded),
        vllm_version=subject.vllm_version,
        suites=[name for name, suite in SUITES.items() if getattr(subject, suite.drives)],
        capabilities=sorted(subject.capabilities),
        claims=sorted(subject.claims),
        answers_for_engine=subject.answers_for_engine,
        notes=[*subject.notes, *fitted.notes],
        out_of_reach=fitted.out_of_reach,
        round_trip=round_trip(subject.space, max(subject.space.span, 16)).to_data(),
        import_roots=sys.path,
        device=device.describe(),
        detects_races=device.detects_races,
    )
