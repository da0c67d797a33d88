"""Replays the baseline's cases, to learn which findings they excuse today."""

from collections.abc import Callable, Iterable, Sequence

from kvconform.baseline import Entry
from kvconform.cases.format import Case
from kvconform.process.messages import Found, Message, SubjectInfo
from kvconform.process.supervisor import ChildLost
from kvconform.signature import Signature

# Before a known failure is called fixed, in case it depends on real time.
_TRIES = 3


class Excuses:
    def __init__(
        self,
        known_failures: Sequence[tuple[Entry, Case]],
        subject: SubjectInfo,
        replay: Callable[[Case], Iterable[Message]],
    ) -> None:
        self._replay = replay
        self.entries: dict[Signature, Entry] = {}
        self.fixed: list[str] = []
        for entry, case in known_failures:
            if entry.covers(subject.name, subject.vllm_version):
                for found in self._failures(entry, case):
                    self.entries[Signature.of(found.violation, case, found.needs)] = entry

    def _failures(self, entry: Entry, case: Case) -> list[Found]:
        for _ in range(_TRIES):
            try:
                messages = list(self._replay(case))
            except ChildLost as lost:
                messages = [Message(found=lost.found)]
            if same := [
                m.found for m in messages if m.found and entry.describes(m.found.violation)
            ]:
                return same
        if not any(m.tally and (m.tally.unjudged or m.tally.refusals) for m in messages):
            self.fixed.append(entry.case)
        return []

    def of(self, signature: Signature) -> Entry | None:
        return next((e for known, e in self.entries.items() if known.explains(signature)), None)
