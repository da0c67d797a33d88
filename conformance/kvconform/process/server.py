"""Does the jobs that the child is sent: loads subjects, replays cases and searches."""

import contextlib
import dataclasses
import functools
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import cast

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.config.plugins import SubjectChoice, resolve
from kvconform.core import changed_lines, coverage
from kvconform.core.errors import UsageError
from kvconform.core.garbage import long_lived
from kvconform.harness import debugger, logged_errors
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.probing import Probed, asked_twice, probe
from kvconform.harness.refused_connections import Unreachable, giving_up_soon
from kvconform.harness.salts import Salts
from kvconform.process.journal import JournalWriter
from kvconform.protocols import Device, Subject
from kvconform.results.coverage import FileCoverage
from kvconform.results.messages import (
    Command,
    Job,
    Message,
    OnBase,
    Replay,
    SubjectInfo,
    Tally,
    View,
)
from kvconform.rules.checker import Violation
from kvconform.search.campaign import Campaign, count
from kvconform.search.examination import at_serving_sizes, examine
from kvconform.search.failure import Failure, Retrier
from kvconform.search.reducer import Limits, reduce
from kvconform.sim import twins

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
        self,
        device: Device,
        journal: JournalWriter,
        send: Callable[[Message], None],
        receive: Callable[[], bytes],
    ) -> None:
        self._device, self._journal, self._send, self._receive = device, journal, send, receive
        self._salts: defaultdict[str, Salts] = defaultdict(Salts)
        self._warm: set[tuple[str, ...]] = set()
        self._loaded: dict[str, Subject] = {}
        self._probed: dict[str, Probed] = {}
        self._loaders: set[object] = set()
        self._campaign: dict[str, Campaign] = {}
        self._run = ""
        self._own_packages: set[str] = set()
        self._reached: dict[str, int] = {}
        """How many probes of each module had been reached when its coverage was last sent."""
        logged_errors.collect()
        debugger.ignore_breakpoints()

    def serve(self, job: Job) -> None:
        if job.run != self._run:
            self._run, self._reached = job.run, {}
            coverage.start_afresh()
        self._serve(job)
        if job.search or job.replay:
            self._send_new_coverage(job.base_roots)

    def _send_new_coverage(self, base: changed_lines.Roots) -> None:
        """A module of vLLM's in which nothing has run is another connector's."""
        news = {}
        for path, module in list(coverage.measured.items()):
            reached = module.reached.count(1)
            is_own = path.partition("/")[0].removesuffix(".py") in self._own_packages
            if module.probes and (reached or is_own) and self._reached.get(path) != reached:
                self._reached[path] = reached
                news[path] = FileCoverage.of(module, changed_lines.of_module(path, base))
        if news:
            self._send(Message(coverage=news))

    def _serve(self, job: Job) -> None:
        key = job.subject.model_dump_json()
        if key not in self._loaded:
            self._loaded[key] = _within_reach_of(self._device, _load(job.subject, self._device))
        subject = self._loaded[key]
        self._own_packages = {name.partition(".")[0] for name in subject.modules}
        load_real_worker = subject.load_real_worker
        is_real = load_real_worker and job.worker != "fast" and self._device.detects_races
        if is_real and load_real_worker and load_real_worker not in self._loaders:
            self._loaders.add(load_real_worker)
            with long_lived():
                load_real_worker()
        self._send(Message(subject=_describe(self._probed.get(key, Probed(subject)), self._device)))
        interpreter = Interpreter(subject, self._device, self._journal, salts=self._salts[key])
        if job.probe and subject.engine and subject.keeps_state and key not in self._probed:
            self._probed[key] = probe(interpreter)
            self._loaded[key] = self._probed[key].subject
            self._serve(job)
            return
        if is_real:
            interpreter = dataclasses.replace(
                interpreter, worker="real", may_imitate=job.worker == "auto"
            )
        ask_base = self._ask_base if job.base_roots else None
        if ask_base:
            interpreter = dataclasses.replace(interpreter, base_starts_with=self._base_starts_with)
        if job.search:
            self._warm_up(interpreter, job.search.suite)
            if job.search.campaign not in self._campaign:
                campaign = Campaign(
                    interpreter, self._send, ask_base, self._ask_machine, job.search, job.base_roots
                )
                self._campaign = {job.search.campaign: campaign}
            self._campaign[job.search.campaign].take_turn(job.search)
        elif job.replay:
            self._replay(interpreter, job.replay)
        elif job.call:
            function, argument = job.call
            self._send(Message(returned=pkgutil.resolve_name(function)(interpreter, argument)))

    def _ask_base(self, case: Case, violation: Violation | None) -> OnBase:
        self._send(Message(for_the_base=(case.to_data(), violation)))
        return cast(OnBase, self._receive().decode())

    def _base_starts_with(self, case: Case) -> bool:
        return self._ask_base(case, None) == "passes"

    def _ask_machine(self, view: View) -> Command:
        self._send(Message(view=view))
        return Command.model_validate_json(self._receive())

    def _warm_up(self, interpreter: Interpreter, suite: str) -> None:
        drives = SUITES[suite].drives
        if (kind := (interpreter.subject.name, drives, interpreter.worker)) not in self._warm:
            self._warm.add(kind)
            data = {"format": 1, "suite": suite, "actions": _WARM_UP[drives]}
            with long_lived():
                interpreter.run(Case.model_validate(data))

    def _replay(self, interpreter: Interpreter, replay: Replay) -> None:
        case = Case.model_validate(replay.case)
        self._warm_up(interpreter, case.suite)
        watching = debugger.debugging if replay.debug else contextlib.nullcontext
        with watching(interpreter) as watched:
            for _ in range(_TRIES_TO_HOLD):
                outcome = watched.run(case)
                if outcome.failed or not outcome.stats["lifted_holds"]:
                    break
        tally, retrier = Tally(unapplied=outcome.unapplied), Retrier(interpreter)
        for violation in outcome.violations:
            tally.violations[violation.rule] += 1
            failure = Failure(outcome, violation)
            if not any(known.is_met_by(failure.signature) for known in replay.known_warnings):
                if replay.reduce:
                    failure, _ = reduce(retrier, failure, Limits())
                signature = retrier.with_only_what_it_needs(failure).signature
                shown = failure.case if replay.reduce else case
                found = examine(interpreter, shown, failure, signature)
                if replay.reduce and not violation.is_warning:
                    found.scaled = at_serving_sizes(interpreter, failure)
                self._send(Message(found=found))
        count(tally, outcome)
        self._send(Message(tally=tally))


def _load(choice: SubjectChoice, device: Device) -> Subject:
    for name, twin in choice.twins.items() if device.detects_races else ():
        twins.install(name, functools.partial(resolve, twin))
    try:
        with long_lived(), giving_up_soon():
            subject = choice.load()
            for twin in choice.twins.values():
                resolve(twin)
            return subject
    except Unreachable as error:
        raise UsageError(f"cannot load {choice.name}: {error}") from None


def _within_reach_of(device: Device, subject: Subject) -> Subject:
    """Only the simulator can stand for several devices, or choose between threads."""
    if device.detects_races:
        return subject
    simulated = {"ranks", "stages", "engines", "thread-switches"}
    return dataclasses.replace(subject, capabilities=set(subject.capabilities) - simulated)


def _describe(probed: Probed, device: Device) -> SubjectInfo:
    subject = probed.subject
    return SubjectInfo(
        name=subject.name,
        loaded=list(subject.loaded),
        vllm_version=subject.vllm_version,
        suites=[name for name, suite in SUITES.items() if getattr(subject, suite.drives)],
        capabilities=sorted(subject.capabilities),
        options={key: list(values) for key, values in subject.options.items()},
        space=subject.space,
        keeps_state=subject.keeps_state,
        has_a_runner=subject.load_real_worker is not None,
        claims=sorted(subject.claims),
        checks=[check.name for check in subject.checks],
        answers_for_engine=subject.answers_for_engine,
        notes=[*subject.notes, *probed.notes],
        problems=list(subject.problems),
        other_block_sizes=probed.other_block_sizes,
        refused=[case.to_data() for case in probed.refused],
        out_of_reach=probed.out_of_reach,
        logged_errors=probed.logged_errors,
        files=[
            f for name in subject.modules if (f := getattr(sys.modules.get(name), "__file__", ""))
        ],
        round_trip=asked_twice(subject.space).to_data(),
        import_roots=sys.path,
        device=device.describe(),
        detects_races=device.detects_races,
    )
