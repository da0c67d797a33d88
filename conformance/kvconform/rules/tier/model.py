"""What a host tier must, may or must not hold, derived from the trace alone.

The model predicts no policy beyond LRU. It divides a run into busy periods, each from a request
to an idle engine until the next, and relies only on the stores of periods that are over.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from kvconform import trace
from kvconform.core.setups import EngineSetup

if TYPE_CHECKING:
    from kvconform.model.cache_layer import CacheLayer
    from kvconform.rules.ledger import Ledger, RequestRecord

FAULT = "a reset or a fault gave the tier a reason to drop what was stored"
FULL = "the tier may have been full"
DRAFTS = "with speculative tokens, which pages belong in the tier is up to the release"


class Residency(NamedTuple):
    state: Literal["must", "may", "must not"]
    reason: str = ""
    """Why it only may be resident."""


def is_one_chain(setup: EngineSetup) -> bool:
    """Whether a prompt's blocks are a single list, of which a hit needs all up to its end."""
    return setup.kinds == {"full"} and len(setup.groups) == 1


def stores_each_block_once(setup: EngineSetup) -> bool:
    """Whether each block is stored at once and in one slot, so a prompt's room is known."""
    return not (setup.lazy or setup.has_state or setup.draft_tokens or setup.ranks > 1)


def is_modelled(setup: EngineSetup) -> bool:
    is_usual = setup.kinds <= {"full", "window", "state"} and setup.stages == 1
    # vLLM makes one group of them if all are alike, whose blocks are then larger.
    are_merged = len(setup.groups) > 1 and setup.is_one_group_in_vllm
    is_usual &= not (setup.has_state and "window" in setup.kinds) and not setup.has_unequal_pages
    is_usual &= not (setup.has_state and setup.state_block < setup.largest_block)
    is_usual &= not (setup.disk_tier or setup.disk_backend or setup.async_init)
    return is_usual and setup.store_trigger == "on_compute" and not are_merged


@dataclass
class Period:
    began_at: int = 0
    requests: dict[str, RequestRecord] = field(default_factory=dict)
    found: dict[str, int] = field(default_factory=dict)
    """For each request, the tokens that it hit, as far as the tier must have had them then."""
    admitted: set[str] = field(default_factory=set)
    had_a_hold: bool = False
    had_a_fault: bool = False


class _Use(NamedTuple):
    """One request's use of its prompt, in a period that is over."""

    segments: list[int]
    """The prefix hash of each segment that was resident at the period's end."""
    newer: set[Hashable]
    """The keys that may be more recent than this request's."""


class TierModel:
    def __init__(self, ledger: Ledger, setup: EngineSetup | None, blocks: int | None) -> None:
        """`setup` is None if the subject has no host tier. `blocks` is a measured capacity."""
        # On a stage where one group has fewer layers than another, its blocks have unused pages.
        has_gaps = bool(setup and min(setup.stages, len(setup.groups)) > 1)
        has_gaps |= bool(setup and setup.has_unequal_pages)
        # Beside Mamba states, vLLM hashes by the smallest unit, and a block may be stored in part.
        if setup and setup.has_state:
            has_gaps |= len({setup.hit_unit, *(group.block_size for group in setup.groups)}) > 1
        self.stores_whole_pages = bool(setup and not has_gaps)
        self.setup = setup if setup and is_modelled(setup) else None
        self.blocks = blocks or (setup.host_blocks if setup else 0)
        self.segments = self.blocks // setup.blocks_for(setup.alignment) if setup else 0
        """How many stretches of `alignment` tokens fit."""
        self.period = Period()
        self.trusted_since = 0
        """A fault or a reset may have dropped what was stored before this time."""
        self._ledger = ledger
        self._has_failed_a_load = self._has_sessions = False
        self._uses: list[_Use] = []
        self._blocks_wanted = 0

    @property
    def has_exact_room(self) -> bool:
        """Whether each segment of a prompt takes exactly one of `segments`."""
        setup = self.setup
        return bool(setup and is_one_chain(setup) and stores_each_block_once(setup))

    @property
    def most_blocks_used(self) -> int:
        setup = self.setup
        assert setup
        if not self.stores_whole_pages:  # a block may be stored in part, and then whole
            return 2 * self._blocks_wanted
        # A chunk takes its whole room even if only one of its blocks is real.
        used = self._ledger.pages_stored // (setup.layers * setup.ranks) * setup.blocks_per_chunk
        in_flight = setup.max_running * setup.blocks_for(setup.max_model_len)
        return min(self._blocks_wanted, used + in_flight)

    @property
    def had_a_fault(self) -> bool:
        return self._has_failed_a_load or self.period.had_a_fault

    @property
    def why_it_may_have_dropped(self) -> str | None:
        """Why the tier may have dropped something that was stored since `trusted_since`."""
        return FAULT if self.had_a_fault else FULL if self.most_blocks_used > self.blocks else None

    def is_shown_by(self, lookup: trace.LookedUp) -> bool:
        """Whether the answer shows all that the tier has of a request that has yet to run."""
        record = self.period.requests.get(lookup.request)
        is_plain = record and not record.skips_cache and isinstance(lookup.hit_tokens, int)
        has_run = lookup.request in self.period.admitted
        return bool(self.setup and is_plain and not (has_run or lookup.local_tokens))

    def _pages_read(self, end: int) -> Iterator[tuple[CacheLayer, int]]:
        for layer in self._ledger.model.layers:
            first = end - 1 if layer.is_state else max(0, end - (layer.window or end))
            yield from ((layer, last) for last in range(end, first, -layer.block_size))

    def residency(self, record: RequestRecord, end: int) -> Residency:
        """Whether the tier holds every page that a hit of the first `end` tokens reads."""
        was_stored, times = self._ledger.was_stored, (self.trusted_since, self.period.began_at)
        if not all(was_stored(record, *page) for page in self._pages_read(end)):
            return Residency("must not")
        if not all(was_stored(record, *page, *times) for page in self._pages_read(end)):
            return Residency("may", FAULT if self.trusted_since else "a store may be in flight")
        reason = self.why_it_may_have_dropped
        if reason and (self.had_a_fault or end > self._kept_as_recent(record)):
            return Residency("may", reason)
        return Residency("must")

    def _hashes(self, record: RequestRecord, tokens: int) -> list[int]:
        assert self.setup
        return list(record.text.hashes[self.setup.alignment - 1 : tokens : self.setup.alignment])

    def _kept_as_recent(self, record: RequestRecord) -> int:
        """How many of its tokens fit in an LRU tier with all that was used beside or after them."""
        assert self.setup
        hashes, most = self._hashes(record, record.prompt_tokens), 0
        admitted = self.period.admitted if self._uses else ()
        newest = [self._room_of(name, self.period.requests[name]) for name in admitted]
        for use in self._uses:
            kept: list[int] = []
            for key, own in zip(use.segments, hashes, strict=False):
                if key != own or len(use.newer.union(kept, [key], *newest)) > self.segments:
                    break
                kept.append(key)
            most = max(most, len(kept))
        return most * self.setup.alignment

    def tokens_to_store(self, record: RequestRecord) -> int:
        assert self.setup
        return record.prompt_tokens + record.max_tokens * self.setup.offload_decode

    def _room_of(self, name: str, record: RequestRecord) -> set[Hashable]:
        """All that a request may have put in the tier, or marked there as used."""
        assert self.setup
        size, layer = self.setup.alignment, self._ledger.model.layers[0]
        own = self._hashes(record, self.tokens_to_store(record))
        touched = self._hashes(record, record.prompt_tokens + record.max_tokens + size - 1)
        marked = {
            key
            for number, key in list(enumerate(touched, 1))[len(own) :]
            if self._ledger.was_stored(record, layer, number * size)
        }
        # Requests that compute one block side by side may each store it.
        is_first = name == next(iter(self.period.requests)) and not record.skips_cache
        return {*marked, *(key if is_first else (name, key) for key in own)}

    def _left_resident(self, name: str, record: RequestRecord) -> list[int]:
        """The segments of its prompt that it found in the tier or stored there."""
        assert self.setup
        size, found, kept = self.setup.alignment, self.period.found.get(name, 0), list[int]()
        layer = self._ledger.model.layers[0]
        for number, key in enumerate(self._hashes(record, record.prompt_tokens), 1):
            ends = range(number * size, max(found, (number - 1) * size), -layer.block_size)
            if not all(
                self._ledger.was_stored(record, layer, e, self.period.began_at) for e in ends
            ):
                break
            kept.append(key)
        return kept

    def _end_the_period(self) -> None:
        period, setup = self.period, self.setup
        is_lru = setup and self.has_exact_room and setup.eviction == "lru"
        if period.had_a_fault:
            self.trusted_since = self._ledger.trace.now
        if self.had_a_fault or self._has_sessions or not is_lru:
            self._uses = []
            return
        rooms = {name: self._room_of(name, record) for name, record in period.requests.items()}
        whole = set[Hashable]().union(*rooms.values())
        for use in self._uses:
            use.newer.update(whole)
        for name, record in period.requests.items() if len(whole) <= self.segments else ():
            if not (record.skips_cache or record.was_cut_short):
                others = set[Hashable]().union(*(rooms[other] for other in rooms if other != name))
                self._uses.append(_Use(self._left_resident(name, record), others))

    def on_submitted(self, event: trace.Submitted) -> None:
        if event.to_an_idle_engine:
            self._end_the_period()
            self.period = Period(self._ledger.trace.now)
        self.period.requests[event.request] = self._ledger.requests[event.request]
        if self.setup:
            self._blocks_wanted += self.setup.blocks_for(event.prompt_tokens + event.max_tokens)

    def on_appended(self, event: trace.Appended) -> None:
        self._has_sessions = True
        if self.setup and is_one_chain(self.setup):
            record = self._ledger.requests[event.request]
            self._blocks_wanted += self.setup.blocks_for(event.prompt_tokens + record.max_tokens)
        else:  # each turn's end is a prompt's end, whose window or state a tier may keep or not
            self.setup = None

    def on_looked_up(self, event: trace.LookedUp) -> None:
        if self.setup and (record := self.period.requests.get(event.request)):
            kept = 0 if event.request in self.period.admitted else self._kept_as_recent(record)
            self.period.found[event.request] = min(kept, event.local_tokens)

    def on_granted(self, event: trace.Granted) -> None:
        self.on_forwarded(event)
        if self.period.found.get(event.request, 0) >= event.local_tokens:
            self.period.found[event.request] = event.local_tokens + event.external_tokens

    def on_forwarded(self, event: trace.Forwarded | trace.Granted) -> None:
        self.period.admitted |= self.period.requests.keys() & {event.request}

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self.period.had_a_hold |= event.holding

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        self.period.had_a_fault |= event.external

    def on_restarted(self, event: trace.Restarted) -> None:
        self.period.had_a_fault = True

    def on_copy_failed(self, event: trace.CopyFailed | trace.IoFailed) -> None:
        self._has_failed_a_load = True

    on_io_failed = on_copy_failed
