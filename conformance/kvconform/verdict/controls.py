"""Without a race detector, a pass means something only if a planted race shows as wrong bytes."""

import tempfile
from functools import cached_property
from pathlib import Path

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.verdict.collector import Collector


class Controls:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def shows_fault(self, control: Case) -> bool:
        """Whether a control case's faulty variant corrupts data on this device."""
        settings, variant = self._collector.settings, control.known_failures[0].subject
        with tempfile.TemporaryDirectory() as out:
            changes = Settings(
                subject=variant, device=settings.device_name, out=Path(out), against=None, checks=()
            )
            faulty = Collector(settings.overridden_by(changes), self._collector.supervisor)
            return any(finding.is_corruption for finding in faulty.replay(control).findings)

    @cached_property
    def _unseen(self) -> list[str]:
        cases = {} if self._collector.subject.detects_races else files.load_folder(files.CONTROLS)
        return [path.stem for path, case in cases.items() if not self.shows_fault(case)]

    def check(self) -> None:
        for name in self._unseen:
            self._collector.mark_inconclusive(
                f"the faulty variant of the control {name} did not fail on this device"
            )
