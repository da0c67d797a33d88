"""The rule on what a full host tier gives up."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.rules.checker import Checker

if TYPE_CHECKING:
    from kvconform.model.fingerprints import Text


@dataclass
class _Use:
    """Of the tier, by a request that had the engine to itself."""

    request: str
    began_at: int
    loaded: int = 0
    segments: list[int] = field(default_factory=list)
    """The prefix hash of each that it loaded or stored, from its first on."""
    newer: set[Hashable] = field(default_factory=set)
    """All that later requests may have put before those."""


class EvictsLeastRecent(Checker):
    """An LRU tier gives up what was used longest ago, and a prompt's end before its start. So as
    much of a prompt is hit as fits in the tier beside all that was used after it."""

    name, consequence = "evicts-least-recent", "waste"
    takes = "a host tier of known size"

    def setup(self) -> None:
        setup = self.ledger.tiered
        self._tier = setup if setup and setup.is_plain_lru else None
        self._uses: list[_Use] = []
        self._alone: _Use | None = None
        self._newest: tuple[str, set[Hashable]] = "", set()
        """The last request, while it has not run, and the room that it will take."""

    def _segments_of(self, text: Text, tokens: int) -> list[int]:
        assert self._tier
        return list(text.hashes[self._tier.alignment - 1 : tokens : self._tier.alignment])

    def on_submitted(self, event: trace.Submitted) -> None:
        if not (tier := self._tier):
            return
        self._count_the_newest()
        if self._alone and event.to_an_idle_engine:
            self._remember(self._alone)
        is_alone = event.to_an_idle_engine and not event.skips_cache
        tokens = event.prompt_tokens + event.max_tokens * tier.offload_decode
        segments = self._segments_of(event.text, tokens)
        # Requests that compute one block side by side may each store it.
        room: set[Hashable] = {key if is_alone else (event.request, key) for key in segments}
        self._newest = event.request, room
        fits = len(segments) <= tier.host_segments
        self._alone = _Use(event.request, self.ledger.trace.now) if is_alone and fits else None

    def _count_the_newest(self) -> None:
        for use in self._uses:
            use.newer |= self._newest[1]
        self._newest = "", set()

    def _remember(self, use: _Use) -> None:
        ledger, record = self.ledger, self.ledger.requests[use.request]
        assert self._tier
        for key in self._segments_of(record.text, record.prompt_tokens):
            end = (len(use.segments) + 1) * self._tier.alignment
            if end > use.loaded and not ledger.was_stored(
                record, ledger.model.layers[0], end, after=use.began_at
            ):
                break
            use.segments.append(key)
        self._uses.append(use)

    def on_granted(self, event: trace.Granted) -> None:
        self._count_the_newest()
        if self._alone and not event.local_tokens:
            self._alone.loaded = event.external_tokens

    def on_looked_up(self, event: trace.LookedUp) -> None:
        tier, record = self._tier, self.ledger.requests.get(event.request)
        if not (tier and record and isinstance(event.hit_tokens, int)) or record.skips_cache:
            return
        if event.request != self._newest[0] or event.local_tokens:
            return
        asked = self._segments_of(record.text, event.num_tokens - 1)
        for use in self._uses:
            kept: list[int] = []
            for key, own in zip(use.segments, asked, strict=False):
                if key != own or len(use.newer.union(kept, [key])) > tier.host_segments:
                    break
                kept.append(key)
            if kept and not self.ledger.intact_tier():
                self.exercised = True
                if event.hit_tokens < (expected := len(kept) * tier.alignment):
                    message = (
                        f"{event.request} hit {event.hit_tokens} tokens, although the first "
                        f"{expected} of {use.request} fit in the tier beside all used since"
                    )
                    self.fail(message, event.site)

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        if event.external:
            self._uses = []
        if event.external or self.ledger.unfinished:
            self._alone = None

    def on_finished(self, event: trace.Finished) -> None:
        if self.ledger.ended_in_prefill(event):
            self._alone = None

    def on_restarted(self, event: trace.Restarted) -> None:
        self._uses, self._alone = [], None

    def on_copy_failed(self, event: trace.CopyFailed | trace.Appended) -> None:
        self._tier = self._alone = None

    on_appended = on_copy_failed
