"""The rule on what a full host tier gives up."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.rules.checker import HostTierChecker

if TYPE_CHECKING:
    from kvconform.core.setups import EngineSetup
    from kvconform.model.fingerprints import Text


# By then a finished request's last stores have been planned, launched and reported.
_STEPS_TO_SETTLE = 4


@dataclass
class _Use:
    """Of the tier, by one request."""

    request: str
    began_at: int
    room: set[Hashable]
    """All that it may put in the tier."""
    is_undisturbed: bool
    found: int = 0
    """The tokens that were hit, as far as the tier must have had them then."""
    steps_since_its_end: int = 0
    segments: list[int] = field(default_factory=list)
    """The prefix hash of each that it found or stored, from its first on."""
    newer: set[Hashable] = field(default_factory=set)
    """All that the requests beside it and after it may have put before those."""


class EvictsLeastRecent(HostTierChecker):
    """An LRU tier gives up what was used longest ago, and a prompt's end before its start. A
    request uses its prompt when it is admitted, also what the device serves of it, and a tier may
    count that until the request ends. So as much of a prompt is hit as fits in the tier with all
    that was used beside it or after it."""

    name, consequence = "evicts-least-recent", "waste"

    def setup(self) -> None:
        setup = self.ledger.tiered
        self._tier = setup if setup and setup.is_plain_lru else None
        self._active: dict[str, _Use] = {}
        self._uses: list[_Use] = []
        """Those that have settled, and whose prompts must then have been in the tier."""
        self._newest: tuple[str, set[Hashable]] = "", set()
        """The last request, while it has not run, and the room that it will take."""

    def why_not_judged(self, setup: EngineSetup) -> str | None:
        return None if self._tier else "the tier is no plain LRU, or had a failed load or a session"

    def _segments_of(self, text: Text, tokens: int) -> list[int]:
        assert self._tier
        return list(text.hashes[self._tier.alignment - 1 : tokens : self._tier.alignment])

    def on_submitted(self, event: trace.Submitted) -> None:
        if not (tier := self._tier):
            return
        self._count_the_newest()
        for use in list(self._active.values()) if event.to_an_idle_engine else ():
            self._settle(use)
        tokens = event.prompt_tokens + event.max_tokens * tier.offload_decode
        # Requests that compute one block side by side may each store it.
        is_alone = not (self._active or event.skips_cache)
        room: set[Hashable] = {
            key if is_alone else (event.request, key)
            for key in self._segments_of(event.text, tokens)
        }
        self._newest = event.request, room
        new = _Use(event.request, self.ledger.trace.now, room, not event.skips_cache)
        for other in self._active.values():
            other.newer |= room
            new.newer |= other.room
        self._active[event.request] = new

    def _count_the_newest(self) -> None:
        for use in self._uses:
            use.newer |= self._newest[1]
        self._newest = "", set()

    def on_finished(self, event: trace.Finished) -> None:
        if not (self._tier and (use := self._active.get(event.request))):
            return
        use.is_undisturbed &= not self.ledger.ended_in_prefill(event)
        # It may also mark as used what others have stored of its output, or of its last segment.
        record, layer = self.ledger.requests[event.request], self.ledger.model.layers[0]
        size, keys = self._tier.alignment, self._segments_of(record.text, len(record.text.hashes))
        marked = {
            key
            for n, key in enumerate(keys[: -(-event.num_tokens // size)], 1)
            if use.room.isdisjoint([key, (use.request, key)])
            and self.ledger.was_stored(record, layer, n * size)
        }
        use.room |= marked
        for other in (*self._active.values(), *self._uses):
            other.newer |= marked

    def on_step_ended(self, event: trace.StepEnded) -> None:
        for use in [u for u in self._active.values() if u.request in self.ledger.finished]:
            use.steps_since_its_end = 0 if event.holding else use.steps_since_its_end + 1
            if use.steps_since_its_end > _STEPS_TO_SETTLE:
                self._settle(use)

    def _settle(self, use: _Use) -> None:
        ledger, record = self.ledger, self.ledger.requests[use.request]
        del self._active[use.request]
        if not (self._tier and use.is_undisturbed) or record.preempted_at:
            return
        if len(use.room | use.newer) > self._tier.host_segments:
            return
        for key in self._segments_of(record.text, record.prompt_tokens):
            end = (len(use.segments) + 1) * self._tier.alignment
            layer = ledger.model.layers[0]
            blocks = range(end, end - self._tier.alignment, -layer.block_size)
            if end > use.found and not all(
                ledger.was_stored(record, layer, last, after=use.began_at) for last in blocks
            ):
                break
            use.segments.append(key)
        self._uses.append(use)

    def on_granted(self, event: trace.Granted) -> None:
        self._count_the_newest()
        if (use := self._active.get(event.request)) and use.found >= event.local_tokens:
            use.found = event.local_tokens + event.external_tokens

    def _must_be_kept(self, use: _Use, asked: list[int]) -> int:
        """How many tokens of what is asked for."""
        assert self._tier
        kept: list[int] = []
        for key, own in zip(use.segments, asked, strict=False):
            if key != own or len(use.newer.union(kept, [key])) > self._tier.host_segments:
                break
            kept.append(key)
        return len(kept) * self._tier.alignment

    def on_looked_up(self, event: trace.LookedUp) -> None:
        if not (self._tier and (asking := self._active.get(event.request))):
            return
        record, asking.found = self.ledger.requests[event.request], 0
        is_judged = event.request == self._newest[0] and not record.skips_cache
        if not (is_judged and isinstance(event.hit_tokens, int) and self._uses):
            return
        asked = self._segments_of(record.text, event.num_tokens - 1)
        expected, last = max((self._must_be_kept(use, asked), use.request) for use in self._uses)
        asking.found = min(expected, event.local_tokens)
        if expected and not (event.local_tokens or self.ledger.intact_tier()):
            self.exercised = True
            if event.hit_tokens < expected:
                message = (
                    f"{event.request} hit {event.hit_tokens} tokens, although the first "
                    f"{expected} of {last} fit in the tier beside all used since"
                )
                self.fail(message, event.site)

    def on_cache_reset(self, event: trace.CacheReset | trace.Restarted) -> None:
        if isinstance(event, trace.Restarted) or event.external:
            self._uses = []
            for use in self._active.values():
                use.is_undisturbed = False

    on_restarted = on_cache_reset

    def on_copy_failed(self, event: trace.CopyFailed | trace.Appended) -> None:
        self._tier = None

    on_appended = on_copy_failed
