"""Rules on what a connector costs the engine: the scheduler's time, and memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from kvconform import trace
from kvconform.rules.checker import Checker, Requirement


class SchedulerNeverBlocks(Checker):
    """A hook on the scheduler's side does no file I/O, does not sleep, and waits for no socket and
    no other thread. Every request on the engine waits meanwhile."""

    name, consequence = "scheduler-never-blocks", "delay"
    needs_race_detector = True

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self.exercised = True

    def on_hook_blocked(self, event: trace.HookBlocked) -> None:
        message = f"{event.hook} made the scheduler wait for {event.on}"
        self.fail(message, event.site, detail=event.on)


def _steady_growth(sizes: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """For each container that grew by the same amount in every round, that amount."""
    steps = {
        path: {
            after.get(path, 0) - before.get(path, 0) for before, after in itertools.pairwise(sizes)
        }
        for path in sorted(sizes[-1])
    }
    return {path: max(each) for path, each in steps.items() if len(each) == 1 and max(each) > 0}


def growth_in(event: trace.Soaked) -> Iterator[tuple[str, str]]:
    """Each container that keeps growing, and in words how."""
    completed, aborted = event.completed, event.aborted
    for path, step in _steady_growth([census.entries for census in completed]).items():
        yield path, f"{path} gains {step} more with each completed request"
    for path, step in _steady_growth([census.entries for census in aborted]).items():
        yield path, f"{path} gains {step} more with each round of aborted requests"
    for path, step in _steady_growth([census.counts for census in aborted]).items():
        if len({census.counts.get(path, 0) for census in completed}) == 1:
            yield (
                path,
                f"the counts in {path} rise by {step} with each round of aborted requests",
            )


class StateIsBounded(Checker):
    """When the same prompt comes again and again, the connector's own containers stop growing, and
    no count in them rises with aborted requests alone, as a leaked reference count does. A
    container whose length the code compares with a limit is left out. This is a warning, since
    another kind of limit may lie beyond so few requests."""

    name, consequence = "state-is-bounded", "leak"
    requires = Requirement("a soak")

    def on_soaked(self, event: trace.Soaked) -> None:
        self.exercised = True
        if growth := [each for each in growth_in(event) if each[0] not in event.have_shrunk]:
            path, message = growth[0]
            others = "\n".join(message for _, message in growth[1:])
            self.fail(f"on an idle engine, {message}", None, others, latent=True, detail=path)
