"""What happens to an example's requests, in a few words.

The search injects faults at these events. Any three in a row for one request are a behaviour,
by which the corpus tells a new case from an old one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from kvconform import trace

if TYPE_CHECKING:
    from kvconform.rules.ledger import Ledger

Event = Literal[
    "submitted",
    "missed",
    "hit",
    "deferred",
    "granted",
    "received",
    "load_failed",
    "prefill_chunk",
    "prefilled",
    "decoded",
    "stored",
    "preempted",
    "finished",
    "held",
    "sent",
    "reset",
]


class Events:
    def __init__(self, ledger: Ledger) -> None:
        self.behaviours: set[str] = set()
        self._ledger = ledger
        self._untaken: dict[Event, str] = {}
        self._recent: dict[str, tuple[str, str]] = {}
        self._owners: dict[int, str] = {}

    def take(self) -> dict[Event, str]:
        """The events since the last call, each with its request. A mere repetition, such as the
        lookup of a request that waits, does not count."""
        taken, self._untaken = self._untaken, {}
        return taken

    def _note(self, request: str, event: Event) -> None:
        earlier, last = self._recent.get(request, ("", ""))
        if event != last or event in ("prefill_chunk", "decoded"):
            self._untaken[event] = trace.external_id(request)
        if event != last:
            self.behaviours.add(f"{earlier}, {last}, {event}")
            self._recent[request] = last, event

    def on_submitted(self, event: trace.Submitted | trace.Appended) -> None:
        self._note(event.request, "submitted")

    on_appended = on_submitted

    def on_looked_up(self, event: trace.LookedUp) -> None:
        hit = event.hit_tokens
        self._note(event.request, "deferred" if hit is None else "hit" if hit else "missed")

    def on_granted(self, event: trace.Granted) -> None:
        if event.external_tokens:
            self._note(event.request, "granted")

    def on_forwarded(self, event: trace.Forwarded) -> None:
        if record := self._ledger.requests.get(trace.external_id(event.request)):
            if event.end < record.prompt_tokens:
                self._note(event.request, "prefill_chunk")
            else:
                is_prefill = event.start < record.prompt_tokens
                self._note(event.request, "prefilled" if is_prefill else "decoded")
            for table in event.block_tables:
                self._owners.update(dict.fromkeys(table, event.request))

    def on_stored(self, event: trace.Stored) -> None:
        if owner := self._owners.get(event.block):
            self._note(owner, "stored")

    def on_preempted(self, event: trace.Preempted) -> None:
        self._note(event.request, "preempted")

    def on_finished(self, event: trace.Finished) -> None:
        self._note(event.request, "held" if event.held else "finished")

    def on_reported(self, event: trace.Reported) -> None:
        has_failed = event.failed or event.invalid_blocks
        for request in sorted(event.received):
            self._note(request, "load_failed" if has_failed else "received")
        for request in sorted(event.sent):
            self._note(request, "sent")

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        for request in self._ledger.unfinished:
            self._note(request, "reset")
