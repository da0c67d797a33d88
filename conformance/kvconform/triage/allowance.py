"""How much a search may spend on reducing. It may cut a reduction short, and never a report."""

from kvconform.triage.reducer import MAX_RUNS, Limits

_SHARE_OF_SEARCH_TIME = 1 / 4
_USUAL_SECONDS = 8.0
_RUNS_FOR_ANY_SEARCH = 800


class Allowance:
    """In seconds for a timed search. Otherwise in runs, so that the seed alone decides."""

    def __init__(self, seconds: float | None, examples: int | None) -> None:
        self._search_seconds, self.is_timed = seconds, seconds is not None
        self._seconds_left = max(_USUAL_SECONDS, (seconds or 0) * _SHARE_OF_SEARCH_TIME)
        self._runs_left = _RUNS_FOR_ANY_SEARCH + 2 * (examples or 0)

    def spend(self, seconds: float, runs: int) -> None:
        self._seconds_left -= seconds
        self._runs_left -= runs

    @property
    def is_out_of_time(self) -> bool:
        return self.is_timed and self._seconds_left <= 0

    def limits(self, decides_the_verdict: bool) -> Limits:
        """The limits of one reduction. A failure that decides the verdict gets the full budget."""
        if self._search_seconds is None:
            return Limits(runs=MAX_RUNS if decides_the_verdict else self._runs_left // 3)
        most = max(_USUAL_SECONDS, self._search_seconds / 30)
        share = min(most, self._seconds_left / 4)
        return Limits(seconds=most if decides_the_verdict else share)
