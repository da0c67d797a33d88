"""A subject in the child process: loaded, tried out, and without the features that it has lost."""

import dataclasses
import functools
import sys
from collections.abc import Collection

from kvconform.cases.actions import SUITES
from kvconform.cases.format import Case
from kvconform.cases.signature import REMOVABLE, feature_of, removable_in
from kvconform.config.environment import variables_set_by_user
from kvconform.config.plugins import SubjectChoice, resolve
from kvconform.core.errors import UsageError
from kvconform.core.features import Trait, capabilities_with, features_of, names_in
from kvconform.core.garbage import long_lived
from kvconform.core.losses import Loss, one_line
from kvconform.harness.interpreter import Interpreter, Journal
from kvconform.harness.own_store import DESTRUCTIVE, HOW_TO_ALLOW, StoreWatch
from kvconform.harness.probing import Probed, asked_twice, probe
from kvconform.harness.refused_connections import Unreachable, giving_up_soon
from kvconform.harness.round_trips import RoundTrips
from kvconform.harness.support import resolve_setup
from kvconform.protocols import Device, Subject, WorkerKind
from kvconform.results.messages import SubjectInfo
from kvconform.sim import twins

_FIRST_ACTIONS = {
    "engine": [{"submit": {"request": "warm-up", "tokens": 9}}],
    "queue": [{"store": {"job": "warm-up"}}, "flush", "poll"],
    "ring": ["forward"],
}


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
    """Drops the capabilities that need the simulator, if the device is a real one."""
    if device.detects_races:
        return subject
    simulated = capabilities_with(Trait.SIMULATOR_ONLY)
    control = subject.control
    return dataclasses.replace(
        subject,
        capabilities=set(subject.capabilities) - simulated,
        control=control and (lambda: _within_reach_of(device, control())),
    )


class LoadedSubject:
    def __init__(
        self,
        choice: SubjectChoice,
        worker: WorkerKind,
        device: Device,
        journal: Journal,
        round_trips: RoundTrips,
    ) -> None:
        self._store_watch = StoreWatch(choice.own_ports)
        subject = _within_reach_of(device, _load(choice, device))
        self._store_watch.read(choice.kv_transfer_config, variables_set_by_user())
        self.interpreter = Interpreter(subject, device, journal, worker=worker)
        self.is_tried_out = False
        self._probed, self._round_trips = Probed(subject), round_trips
        self._left_out_by_user = subject.space.left_out
        self._losses: dict[str | None, Loss] = {}
        self._warm: set[str] = set()
        self._proven: set[frozenset[str]] = set()
        self._lose(*subject.losses)
        if subject.keeps_state and not subject.scratch_store:
            self._withhold("no prompt was seen to be stored and loaded")
        with long_lived():
            try:
                if subject.load_worker:
                    subject.load_worker(worker, device.detects_races)
            except Exception as error:
                self._lose(Loss(None, f"vLLM's worker cannot be imported: {one_line(error)}"))
            self.prove(self._in_every_example)

    @property
    def subject(self) -> Subject:
        return self.interpreter.subject

    @functools.cached_property
    def _in_every_example(self) -> frozenset[str]:
        """The features that the settings or the connector's config fix."""
        return features_of(resolve_setup(self.subject, "lifecycle", {}).model_dump())

    def _lose(self, *losses: Loss) -> None:
        for loss in losses:
            if loss.feature not in self._left_out_by_user:
                self._losses.setdefault(loss.feature, loss)
        left_out = self._left_out_by_user.union(filter(None, self._losses), self.subject.withheld)
        space = dataclasses.replace(self.subject.space, left_out=left_out)
        self._become(dataclasses.replace(self.subject, space=space))

    def _withhold(self, because: str | None) -> None:
        """The faults that would destroy what its store holds; with no reason, none."""
        offered = {*map(feature_of, self.subject.capabilities)} - self._left_out_by_user
        reason = f"its store may hold your data, as {because}. {HOW_TO_ALLOW}"
        withheld = {fault: reason for fault in DESTRUCTIVE if because and fault in offered}
        self._become(dataclasses.replace(self.subject, withheld=withheld))
        self._lose()

    def _become(self, subject: Subject) -> None:
        self.interpreter = dataclasses.replace(self.interpreter, subject=subject)

    def prove(self, features: Collection[str] = REMOVABLE) -> list[str]:
        """Run the round trips of these features, and return those that passed."""
        if None in self._losses:
            return []
        results = self._round_trips.run(self.interpreter, {*features} - self._left_out_by_user)
        self._lose(*filter(None, results.values()))
        return [feature for feature, loss in results.items() if feature and not loss]

    def try_out(self) -> None:
        """Learn what the subject takes, and whether its plainest example can be judged at all."""
        self.is_tried_out, subject = True, self.subject
        if not subject.engine or self._fatal_losses:
            return
        if subject.load_worker and not subject.keeps_state:
            with long_lived():
                outcome = self.interpreter.run(_first_case("lifecycle"))
            self._warm.add("engine")
            self._probed = Probed(subject, out_of_reach=outcome.inconclusive)
            self._probed.corrupting += [outcome.case] * outcome.has_wrong_data
            if not outcome.refusal:
                return
        elif not subject.keeps_state:
            return
        watch = self._store_watch
        guard = watch.watch if subject.withheld else None
        self._probed = probe(dataclasses.replace(self.interpreter, guard=guard))
        self._become(self._probed.subject)
        if subject.withheld and (watch.outside or self._probed.has_loaded):
            self._withhold(watch.outside)
            guard = None if watch.outside else watch.guard
            self.interpreter = dataclasses.replace(self.interpreter, guard=guard)

    def _warm_up(self, suite: str) -> None:
        """Runs one small case first. Imports and caches that fill on first use would otherwise
        count as search time, and make a replay differ from the search that found the case."""
        if (drives := SUITES[suite].drives) not in self._warm and not self._fatal_losses:
            self._warm.add(drives)
            with long_lived():
                outcome = self.interpreter.run(_first_case(suite))
            if outcome.misfit and drives != "engine":
                self._lose(Loss("queue" if drives == "queue" else None, outcome.misfit))

    @property
    def _fatal_losses(self) -> list[Loss]:
        return [self._losses[f] for f in self._losses if f in (None, *self._in_every_example)]

    def prepare(self, suite: str, case: Case | None = None) -> tuple[list[str], bool]:
        """Runs the round trips that a case or a search needs. Returns a message for each feature
        that is lost, and whether anything is left to run."""
        drives = SUITES[suite].drives
        features: Collection[str] = {drives}
        if drives == "engine":
            features = removable_in(case) if case else REMOVABLE
            if (due := frozenset(features)) not in self._proven:
                self._proven.add(due)
                self.prove(due)
        self._warm_up(suite)
        losses = self._fatal_losses or [v for k, v in self._losses.items() if k in features]
        can_run = not losses or not (case or self._fatal_losses or drives != "engine")
        return [loss.explained(self.subject.newest_tested) for loss in losses], can_run

    def describe(self) -> SubjectInfo:
        subject, probed, device = self.subject, self._probed, self.interpreter.device
        fatal = (loss.explained(subject.newest_tested) for loss in self._fatal_losses)
        details = None if self._fatal_losses else subject.describe_engine
        modules = (sys.modules.get(name) for name in subject.modules)
        return SubjectInfo(
            name=subject.name,
            loaded=list(subject.loaded),
            vllm_version=subject.vllm_version,
            suites=[name for name, suite in SUITES.items() if getattr(subject, suite.drives)],
            capabilities=sorted(subject.capabilities),
            options={key: list(values) for key, values in subject.options.items()},
            space=subject.space,
            always_on=sorted(names_in(resolve_setup(subject, "lifecycle", {}).model_dump())),
            keeps_state=subject.keeps_state,
            claims=sorted(subject.claims),
            checks=[check.name for check in subject.checks],
            answers_for_engine=subject.answers_for_engine,
            notes=[*subject.notes, *probed.notes, *_about_what_is_withheld(subject)],
            unmodelled=list(subject.unmodelled),
            losses=list(self._losses.values()),
            corrupting=[case.to_data() for case in probed.corrupting],
            problems=list(subject.problems),
            other_block_sizes=probed.other_block_sizes,
            refused=[case.to_data() for case in probed.refused],
            out_of_reach=next(fatal, probed.out_of_reach),
            logged_errors=probed.logged_errors,
            files=[file for module in modules if (file := getattr(module, "__file__", ""))],
            round_trip=asked_twice(subject).to_data(),
            import_roots=sys.path,
            device=device.describe(),
            engine_details=details(self.interpreter.worker, device.detects_races)
            if details
            else {},
            detects_races=device.detects_races,
        )


def _about_what_is_withheld(subject: Subject) -> list[str]:
    faults = " and ".join(f"{fault}s" for fault in subject.withheld)
    return [f"{faults} were not checked: {reason}" for reason in {*subject.withheld.values()}]


def _first_case(suite: str) -> Case:
    actions = _FIRST_ACTIONS[SUITES[suite].drives]
    return Case.model_validate({"format": 1, "suite": suite, "actions": actions})
