"""Does the jobs that the child is sent: loads subjects, replays cases and searches."""

import contextlib
import dataclasses
import os
import pkgutil
from collections.abc import Callable

from kvconform.cases.format import Case
from kvconform.config import plugins
from kvconform.core.garbage import long_lived
from kvconform.core.redaction import conceal
from kvconform.coverage import probes
from kvconform.coverage.aim import Aim
from kvconform.harness import debugger, logged_errors
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.on_base import OnBase
from kvconform.harness.round_trips import RoundTrips
from kvconform.process.journal import JournalWriter
from kvconform.process.loaded_subject import LoadedSubject
from kvconform.protocols import Device
from kvconform.results.coverage import FileCoverage
from kvconform.results.messages import (
    Call,
    Command,
    Job,
    Message,
    NewCoverage,
    Prove,
    QuestionForBase,
    ReadLines,
    Replay,
    Returned,
    Search,
    Tally,
    View,
)
from kvconform.rules.checker import Violation
from kvconform.search.campaign import Campaign, count
from kvconform.search.sizes_from_source import constants_of
from kvconform.triage.comparing import compared
from kvconform.triage.triage import Triage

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
        self._loaded: dict[tuple[str, str], LoadedSubject] = {}
        self._round_trips = RoundTrips()
        self._campaign: dict[str, Campaign] = {}
        self._last_on_base: dict[str, OnBase] = {}
        """A case is often asked about several times in a row."""
        self._run = ""
        self._own_packages: set[str] = set()
        self._reached: dict[str, int] = {}
        """How many probes of each module had been reached when its coverage was last sent."""
        logged_errors.collect()
        debugger.ignore_breakpoints()

    def serve(self, job: Job) -> None:
        if job.run != self._run:
            self._run, self._reached = job.run, {}
            probes.forget_aimed_lines()
            probes.start_afresh()
        self._last_on_base = {}
        conceal(job.subject.kv_transfer_config, dict(os.environ))
        self._serve(job)
        if isinstance(job.work, Search | Replay):
            self._send_new_coverage(job.aim)

    def _send_new_coverage(self, aim: Aim) -> None:
        """Sends the coverage, without those of vLLM's modules in which nothing has run."""
        news = {}
        for path, module in list(probes.measured.items()):
            reached = module.reached.count(1)
            is_own = path.partition("/")[0].removesuffix(".py") in self._own_packages
            if (
                module.probes
                and (reached or is_own or not module.is_whole or aim.targeted(path, module.text))
                and self._reached.get(path) != reached
            ):
                self._reached[path] = reached
                news[path] = FileCoverage.of(
                    module, aim.changed(path, module.text), aim.targeted(path, module.text)
                )
        if news:
            self._send(NewCoverage(files=news))

    def _subject_for(self, job: Job) -> LoadedSubject:
        if (key := (job.subject.model_dump_json(), job.worker)) not in self._loaded:
            self._loaded[key] = LoadedSubject(
                job.subject, job.worker, self._device, self._journal, self._round_trips
            )
            probes.start_afresh("vllm/")  # importing it runs code of other connectors
        loaded = self._loaded[key]
        self._own_packages = {name.partition(".")[0] for name in loaded.subject.modules}
        if job.probe and not loaded.is_tried_out:
            self._send(loaded.describe())  # the watchdog starts with this
            loaded.try_out()
        return loaded

    def _is_ready(self, loaded: LoadedSubject, suite: str, case: Case | None = None) -> bool:
        losses, can_run = loaded.prepare(suite, case)
        if losses:
            self._send(loaded.describe())
            self._send(Tally(inconclusive=set(losses)))
        return can_run

    def _serve(self, job: Job) -> None:
        if isinstance(job.work, ReadLines):
            with long_lived():
                deployment = plugins.installed("deployments")["vllm"].load()(job.work.lines)
            self._send(Returned(value=deployment.model_dump(mode="json")))
            return
        loaded = self._subject_for(job)
        self._send(loaded.describe())
        match job.work:
            case Search() as search if self._is_ready(loaded, search.suite):
                self._campaign_for(job, search, self._aimed(job, loaded)).take_turn(search)
            case Replay() as replay:
                case = Case.model_validate(replay.case)
                if self._is_ready(loaded, case.suite, case):
                    self._replay(self._aimed(job, loaded), case, replay)
            case Prove(suites=suites):
                for suite in suites:
                    self._is_ready(loaded, suite)
                self._send(Returned(value=loaded.prove()))
            case Call(function=function, argument=argument):
                answer = pkgutil.resolve_name(function)(self._aimed(job, loaded), argument)
                self._send(Returned(value=answer))

    def _aimed(self, job: Job, loaded: LoadedSubject) -> Interpreter:
        job.aim.measure_outside_the_connector(loaded.subject.engine_modules)
        return dataclasses.replace(
            loaded.interpreter, base=self._ask_base if job.aim.base else None
        )

    def _campaign_for(self, job: Job, search: Search, interpreter: Interpreter) -> Campaign:
        if search.campaign not in self._campaign:
            constants = constants_of(interpreter, job.aim, job.subject.kv_transfer_config)
            arguments = interpreter, self._send, self._ask_machine, search, job.aim, constants
            self._campaign = {search.campaign: Campaign(*arguments)}
        return self._campaign[search.campaign]

    def _ask_base(self, case: Case, violation: Violation | None) -> OnBase:
        answer = self._last_on_base.get(case.content)
        if not answer or answer.may_vary:
            self._send(QuestionForBase(case=case.to_data(), violation=violation))
            answer = OnBase.model_validate_json(self._receive())
            self._last_on_base = {case.content: answer}
        return answer

    def _ask_machine(self, view: View) -> Command:
        self._send(view)
        return Command.model_validate_json(self._receive())

    def _replay(self, interpreter: Interpreter, case: Case, replay: Replay) -> None:
        watching = debugger.debugging if replay.debug else contextlib.nullcontext
        with watching(interpreter) as watched:
            for _ in range(_TRIES_TO_HOLD):
                outcome = watched.run(case)
                if outcome.failed or not outcome.stats["lifted_holds"]:
                    break
        outcome, comparison = compared(interpreter, outcome)
        tally = Tally(unapplied=outcome.unapplied, comparison=comparison)
        tally.add(Triage(interpreter, self._send, replay).take_replayed(outcome, case, replay))
        count(tally, outcome)
        self._send(tally)
