"""Does the jobs that the child is sent: loads subjects, replays cases and searches."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable

from kvconform.cases.format import Case
from kvconform.coverage import changed_lines, probes
from kvconform.harness import debugger, logged_errors
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.on_base import OnBase
from kvconform.harness.round_trips import RoundTrips
from kvconform.process.journal import JournalWriter
from kvconform.process.loaded_subject import LoadedSubject
from kvconform.protocols import Device
from kvconform.results.coverage import FileCoverage
from kvconform.results.messages import Command, Job, Message, Replay, Search, Tally, View
from kvconform.rules.checker import Violation
from kvconform.search.campaign import Campaign, count
from kvconform.triage.comparing import compared
from kvconform.triage.explain.examination import at_serving_sizes, examine
from kvconform.triage.failure import Failure, Retrier
from kvconform.triage.reducer import Limits, reduce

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
            probes.start_afresh()
        self._last_on_base = {}
        self._serve(job)
        if job.search or job.replay:
            self._send_new_coverage(job.base_roots)

    def _send_new_coverage(self, base: changed_lines.Roots) -> None:
        """A module of vLLM's in which nothing has run is another connector's."""
        news = {}
        for path, module in list(probes.measured.items()):
            reached = module.reached.count(1)
            is_own = path.partition("/")[0].removesuffix(".py") in self._own_packages
            if module.probes and (reached or is_own) and self._reached.get(path) != reached:
                self._reached[path] = reached
                news[path] = FileCoverage.of(module, changed_lines.of_module(path, base))
        if news:
            self._send(Message(coverage=news))

    def _subject_for(self, job: Job) -> LoadedSubject:
        if (key := (job.subject.model_dump_json(), job.worker)) not in self._loaded:
            self._loaded[key] = LoadedSubject(
                job.subject, job.worker, self._device, self._journal, self._round_trips
            )
            probes.start_afresh("vllm/")  # importing it runs code of other connectors
        loaded = self._loaded[key]
        self._own_packages = {name.partition(".")[0] for name in loaded.subject.modules}
        if job.probe and not loaded.is_tried_out:
            self._send(Message(subject=loaded.describe()))  # the watchdog starts with this
            loaded.try_out()
        return loaded

    def _is_ready(self, loaded: LoadedSubject, suite: str, case: Case | None = None) -> bool:
        losses, can_run = loaded.prepare(suite, case)
        if losses:
            self._send(Message(subject=loaded.describe(), tally=Tally(inconclusive=set(losses))))
        return can_run

    def _serve(self, job: Job) -> None:
        loaded = self._subject_for(job)
        self._send(Message(subject=loaded.describe()))
        if job.search:
            if self._is_ready(loaded, job.search.suite):
                self._search(self._interpreter_for(job, loaded), job.search, job.base_roots)
        elif job.replay:
            case = Case.model_validate(job.replay.case)
            if self._is_ready(loaded, case.suite, case):
                self._replay(self._interpreter_for(job, loaded), case, job.replay)
        elif job.prove:
            for suite in job.prove:
                self._is_ready(loaded, suite)
            self._send(Message(returned=loaded.prove()))
        elif job.call:
            function, argument = job.call
            answer = pkgutil.resolve_name(function)(self._interpreter_for(job, loaded), argument)
            self._send(Message(returned=answer))

    def _interpreter_for(self, job: Job, loaded: LoadedSubject) -> Interpreter:
        if not job.base_roots:
            return loaded.interpreter
        return dataclasses.replace(loaded.interpreter, base=self._ask_base)

    def _search(self, interpreter: Interpreter, search: Search, base: changed_lines.Roots) -> None:
        if search.campaign not in self._campaign:
            campaign = Campaign(interpreter, self._send, self._ask_machine, search, base)
            self._campaign = {search.campaign: campaign}
        self._campaign[search.campaign].take_turn(search)

    def _ask_base(self, case: Case, violation: Violation | None) -> OnBase:
        answer = self._last_on_base.get(case.content)
        if not answer or answer.may_vary:
            self._send(Message(for_the_base=(case.to_data(), violation)))
            answer = OnBase.model_validate_json(self._receive())
            self._last_on_base = {case.content: answer}
        return answer

    def _ask_machine(self, view: View) -> Command:
        self._send(Message(view=view))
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
        retrier, ask_base = Retrier(interpreter), interpreter.base
        for violation in outcome.violations:
            tally.violations[violation.rule] += 1
            failure = Failure(outcome, violation)
            is_old = ask_base is not None and ask_base(case, violation).fails_like(violation)
            shown = (k for k in replay.known_warnings if (k.standing == "old warning") == is_old)
            if not any(known.signature.outline.is_met_by(failure.signature) for known in shown):
                if replay.reduce:
                    failure, _ = reduce(retrier, failure, Limits())
                signature = retrier.with_only_what_it_needs(failure, replay.is_an_entry).signature
                reported = failure.case if replay.reduce else case
                found = examine(interpreter, reported, failure, signature)
                found.is_preexisting = is_old
                if replay.reduce and not violation.is_warning:
                    found.scaled = at_serving_sizes(interpreter, failure)
                self._send(Message(found=found))
        count(tally, outcome)
        tally.inconclusive |= retrier.harness_errors
        self._send(Message(tally=tally))
