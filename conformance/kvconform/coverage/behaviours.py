"""What an example's requests went through, so that the fuzzer can tell a new case from an old.

Each request's life is a row of words, and any three in a row are one behaviour. Lines of the
subject would say more, but tracing them costs more examples than it gains.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvconform import trace

if TYPE_CHECKING:
    from kvconform.rules.ledger import Ledger


class Behaviours:
    def __init__(self, ledger: Ledger) -> None:
        self.seen: set[str] = set()
        self._ledger = ledger
        self._recent: dict[str, tuple[str, str]] = {}
        self._owners: dict[int, str] = {}

    def _say(self, request: str, word: str) -> None:
        earlier, last = self._recent.get(request, ("", ""))
        if word != last:
            self.seen.add(f"{earlier}, {last}, {word}")
            self._recent[request] = last, word

    def on_looked_up(self, event: trace.LookedUp) -> None:
        answer = "deferred" if event.hit_tokens is None else "hit" if event.hit_tokens else "miss"
        self._say(event.request, f"local and {answer}" if event.local_tokens else answer)

    def on_granted(self, event: trace.Granted) -> None:
        if event.external_tokens:
            self._say(event.request, "second load" if self._ledger.open_grants else "load")

    def on_forwarded(self, event: trace.Forwarded) -> None:
        if record := self._ledger.requests.get(event.request):
            self._say(event.request, "chunk" if event.end < record.prompt_tokens else "token")
            for table in event.block_tables:
                self._owners.update(dict.fromkeys(table, event.request))

    def on_stored(self, event: trace.Stored) -> None:
        if owner := self._owners.get(event.block):
            self._say(owner, "store")

    def on_preempted(self, event: trace.Preempted) -> None:
        self._say(event.request, "preemption")

    def on_finished(self, event: trace.Finished) -> None:
        self._say(event.request, "held" if event.held else "finish")

    def on_reported(self, event: trace.Reported) -> None:
        for request in event.received:
            self._say(request, "failed" if event.failed or event.invalid_blocks else "received")
        for request in event.sent:
            self._say(request, "sent")

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        for request in self._recent.keys() & self._ledger.unfinished.keys():
            self._say(request, "external reset" if event.external else "reset")
