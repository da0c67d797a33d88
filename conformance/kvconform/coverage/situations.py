"""Which of the situations that breed bugs an example got into. A pass says little without them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvconform import trace

if TYPE_CHECKING:
    from kvconform.rules.ledger import Ledger

SITUATIONS = (
    "a load after a local hit",
    "two loads at once",
    "an abort mid-load",
    "an abort mid-prefill",
    "a deferred lookup",
    "a failed load",
    "a load after a preemption",
    "a preemption with a store in flight",
    "a block reused under a transfer",
    "a store that outlives its request",
    "a reset under a running request",
    "a reset mid-load",
    "a load after a restart",
)


class Reach:
    """Listens before the ledger does, so it sees the state that each event came upon."""

    def __init__(self, ledger: Ledger) -> None:
        self.reached: set[str] = set()
        self._ledger = ledger
        self._owners: dict[int, tuple[str, int]] = {}
        """For each block, the request that was last given it, and when."""
        self._stored_in_step: dict[int, int] = {}
        self._has_restarted = False

    def _note(self, situation: str, happened: object = True) -> None:
        assert situation in SITUATIONS
        if happened:
            self.reached.add(situation)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._note("a deferred lookup", event.hit_tokens is None)

    def on_granted(self, event: trace.Granted) -> None:
        record = self._ledger.requests.get(event.request)
        if record and event.external_tokens:
            self._note("a load after a local hit", event.local_tokens)
            self._note("two loads at once", self._ledger.open_grants)
            self._note("a load after a preemption", record.preempted_at)
            self._note("a load after a restart", self._has_restarted)

    def on_forwarded(self, event: trace.Forwarded) -> None:
        step = self._ledger.step_of(self._ledger.trace.now)
        for table in event.block_tables:
            for block in table:
                if self._owners.get(block, ("",))[0] != event.request:
                    # Its last owner's store ran only in this very step, as a flush makes it.
                    was_flushed = self._stored_in_step.get(block) == step
                    self._note("a block reused under a transfer", was_flushed)
                    self._owners[block] = event.request, self._ledger.trace.now

    def on_finished(self, event: trace.Finished) -> None:
        if record := self._ledger.requests.get(event.request):
            self._note("an abort mid-load", event.request in self._ledger.open_grants)
            self._note("an abort mid-prefill", 0 < record.computed.stop < record.prompt_tokens)

    def on_stored(self, event: trace.Stored) -> None:
        ledger = self._ledger
        owner, since = self._owners.get(event.block, ("", 0))
        if record := ledger.requests.get(owner):
            self._note("a store that outlives its request", owner in ledger.finished)
            self._note("a preemption with a store in flight", record.preempted_at > since)
        self._stored_in_step[event.block] = ledger.step_of(ledger.trace.now)

    def on_copy_failed(self, event: trace.CopyFailed) -> None:
        self._note("a failed load")

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        ledger = self._ledger
        running = (record.computed for record in ledger.unfinished.values())
        self._note("a reset under a running request", any(running))
        self._note("a reset mid-load", ledger.open_grants)

    def on_restarted(self, event: trace.Restarted) -> None:
        self._has_restarted = True
