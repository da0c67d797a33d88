"""The rule that every request ends, which also says what a stuck one waits for."""

from typing import NamedTuple

from kvconform import trace
from kvconform.core.source import Site
from kvconform.rules.checker import AT, Checker

_RELEASE = "waits to be reported sent"
_LOAD = "waits for its load to be reported"
_LOOKUP = "waits for its lookup, which the connector defers"
_SCHEDULER = "waits to be scheduled"
# Requests queue up behind one that is stuck, so waits that involve the connector come first.
_MOST_TELLING_FIRST = (_LOAD, _LOOKUP, _RELEASE, _SCHEDULER)


class _Wait(NamedTuple):
    state: str
    last_hook: str
    site: Site | None = None
    looked_up_at: int = 0


_UNSEEN = _Wait(_SCHEDULER, "no hook")


class EventuallyCompletes(Checker):
    """Once no stream is delayed and no fault is injected, every request finishes and no call blocks
    for ever."""

    name, consequence = "eventually-completes", "hang"

    def setup(self) -> None:
        self._waits: dict[str, _Wait] = {}
        """In the order of their last hooks."""

    def _note(self, request: str, wait: _Wait) -> None:
        self._waits.pop(request, None)
        self._waits[request] = wait

    def on_looked_up(self, event: trace.LookedUp) -> None:
        state = _LOOKUP if event.hit_tokens is None else _SCHEDULER
        self._note(event.request, _Wait(state, "a lookup", event.site, self.ledger.trace.now))

    def on_granted(self, event: trace.Granted) -> None:
        if event.external_tokens and event.is_async:
            self._note(event.request, _Wait(_LOAD, "an allocation"))

    def on_reported(self, event: trace.Reported) -> None:
        for request in sorted(event.received):
            self._note(request, _Wait(_SCHEDULER, "the report of its load", event.site))

    def on_forwarded(self, event: trace.Forwarded) -> None:
        self._note(event.request, _Wait(_SCHEDULER, "a forward pass"))

    def on_preempted(self, event: trace.Preempted) -> None:
        self._note(event.request, _Wait(_SCHEDULER, "a preemption"))

    def on_finished(self, event: trace.Finished) -> None:
        is_loading = event.request in self.ledger.open_grants
        if is_loading or event.held:
            wait = _Wait(_LOAD if is_loading else _RELEASE, "the finish hook", event.site)
            self._note(event.request, wait)
        else:  # if a proxy has sent it again, that attempt has an id of its own
            self._waits.pop(event.request, None)

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self.exercised = True

    def on_stalled(self, event: trace.Stalled) -> None:
        if not event.requests:
            return
        stuck = {
            name: wait for name, wait in reversed(self._waits.items()) if name in event.requests
        }
        stuck |= {name: _UNSEEN for name in event.requests if name not in stuck}
        # A deferral holds a request back only while the scheduler goes on asking.
        lately = self.ledger.steps_ago(max(1, event.steps // 2))
        for name, wait in stuck.items():
            if wait.state == _LOOKUP and wait.looked_up_at < lately:
                stuck[name] = wait._replace(state=_SCHEDULER)
        name = min(stuck, key=lambda name: _MOST_TELLING_FIRST.index(stuck[name].state))
        names, wait = ", ".join(event.requests), stuck[name]
        self.fail(
            f"{names} made no progress in {event.steps} steps with no fault or delay: "
            f"{name} {wait.state}",
            None,
            "\n".join(
                f"{name} {state}; last came {hook}" + (f", at {site}" if site else "")
                for name, (state, hook, site, _) in sorted(stuck.items())
            ),
            detail=f"{wait.state}{AT}{wait.last_hook}",
        )

    def on_deadlocked(self, event: trace.Deadlocked) -> None:
        message = "the engine's thread is blocked for ever"
        self.fail(message, event.site, event.threads, detail="deadlock")
