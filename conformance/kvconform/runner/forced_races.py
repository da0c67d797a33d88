"""A real device passes a case that has a race, unless holds bring about the bad order. So the
simulator looks for one, and the case is run again with the holds that it derives."""

from functools import cached_property
from pathlib import Path

from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.process.subject_process import SubjectProcess
from kvconform.process.supervisor import ChildLost
from kvconform.results.messages import Call, ForcedRace, HarnessError, Tally, returned_in
from kvconform.results.report import Finding, unseen
from kvconform.verdict.collector import Collector

NOT_REPRODUCED = "the simulator finds a race that this device could not be made to show"
_FORCE_RACE = "kvconform.triage.explain.forcing:force_race"


class RaceForcer:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    @cached_property
    def _simulator(self) -> SubjectProcess | None:
        if self._collector.subject.detects_races:
            return None
        settings = self._collector.settings
        simulated = settings.overridden_by(Settings(device=settings.simulator_name))
        return SubjectProcess(simulated, self._collector.supervisor)

    def _note_no_second_opinion(self, cause: str) -> None:
        reason = "some cases ran only with their own holds; on the simulator, "
        self._collector.report.add_gaps(unseen(reason + cause.partition("\n")[0]))

    def force(self, path: Path, case: Case, tally: Tally) -> list[Finding]:
        if not self._simulator:
            return []
        collector = self._collector
        try:
            messages = list(
                self._simulator.ask(Call(function=_FORCE_RACE, argument=case.to_data()))
            )
        except (UsageError, ChildLost) as error:
            self._note_no_second_opinion(str(error))
            self._simulator = None
            return []
        tally.inconclusive.update(m.text for m in messages if isinstance(m, HarnessError))
        race = ForcedRace(**returned_in(messages) or {})
        if race.unknown_because:
            self._note_no_second_opinion(race.unknown_because)
        elif race.rule:
            for held in race.cases:
                findings = collector.replay(Case(**held)).findings
                if any(finding.is_corruption for finding in findings):
                    return findings
            tally.inconclusive.add(f"{NOT_REPRODUCED} ({race.rule})")
        for reason in sorted(tally.inconclusive):
            collector.mark_inconclusive(f"{path}: {reason}")
        return []
