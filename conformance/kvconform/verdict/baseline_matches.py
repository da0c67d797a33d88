"""Replays the baseline's cases, to learn which failures they suppress today."""

from collections.abc import Callable, Sequence

from kvconform.cases.baseline_entry import Entry
from kvconform.cases.format import Case
from kvconform.cases.signature import Signature
from kvconform.results.messages import Found, Known, Message, SubjectInfo, Tally

# Before a known failure is called fixed, in case it depends on real time.
_TRIES = 3


def _as_listed(entry: Entry, case: Case, today: Signature) -> Signature:
    """What the entry excuses. If today's replay alone decided that, a new bug that needs less than
    the listed one would excuse itself."""
    written = Signature.of(today.place, case)
    if entry.conditions is not None:
        return written.with_only(entry.conditions)
    # A case may have keys that it does not need, and here only the replay can tell which.
    return today if today.conditions else written


class BaselineMatches:
    def __init__(
        self,
        known_failures: Sequence[tuple[Entry, Case]],
        subject: SubjectInfo,
        chosen_as: str,
        replay: Callable[[Case, list[Entry]], list[Message]],
    ) -> None:
        self.known: list[Known] = []
        self.fixed: list[str] = []
        self.changed: dict[str, Case] = {}
        """The entries whose cases fail, but not as listed."""
        self.notes: list[str] = []
        self.replays: dict[str, list[Message]] = {}
        """By the case's content, so that it need not run again as a regression case."""
        self._subject, self._replay = subject, replay
        own = [(e, case) for e, case in known_failures if e.subject in (subject.name, chosen_as)]
        self._entries = [(e, case) for e, case in own if e.applies_to(subject.vllm_version)]
        if own and not self._entries:
            self.notes.append(f"no entry of the baseline is for vLLM {subject.vllm_version}")
        for entry, case in self._entries:
            self._try(entry, case)

    def _try(self, entry: Entry, case: Case) -> None:
        for attempt in range(_TRIES):
            if attempt or case.content not in self.replays:
                self.replays[case.content] = self._replay(case, self.of_case(case))
            founds = [m for m in self.replays[case.content] if isinstance(m, Found)]
            for found in (found for found in founds if entry.describes(found.violation)):
                signature = _as_listed(entry, case, found.signature)
                self.known.append(Known(signature=signature, standing="baseline", entry=entry.case))
                return
        tallies = [m for m in self.replays[case.content] if isinstance(m, Tally)]
        others = self.of_case(case)
        violations = [f.violation for f in founds if f.violation.fails(self._subject.claims, False)]
        if any(not any(e.describes(violation) for e in others) for violation in violations):
            self.changed[entry.case] = case
            return
        has_run = tallies and not any(tally.inconclusive or tally.refusals for tally in tallies)
        # On a development version, an entry for a release may be needed yet.
        is_its_version = entry.covers(entry.subject, self._subject.vllm_version)
        if has_run and is_its_version and not violations:
            self.fixed.append(entry.case)

    def of_case(self, case: Case) -> list[Entry]:
        return [entry for entry, its_case in self._entries if its_case.content == case.content]

    def of_lost_child(self, found: Found) -> list[Entry]:
        """The entries that fit a death or a hang. This is not tested, since each try ends the
        child."""
        cases = {known.entry for known in self.known if known.signature.subsumes(found.signature)}
        return [entry for entry, _ in self._entries if entry.case in cases]
