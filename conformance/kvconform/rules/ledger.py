"""What several rules need to remember, derived from the trace alone."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.core.setups import EngineSetup, Strict

if TYPE_CHECKING:
    from kvconform.model.cache_layer import CacheLayer
    from kvconform.model.fingerprints import Page, Text
    from kvconform.protocols import Bench, Subject

# A finished request's last store is planned in the next step and may be launched in the one after.
_FINAL_STORE_STEPS = 2


@dataclass
class Grant:
    """The right to load into some blocks, until the load is reported or its forward pass runs."""

    request: str
    blocks: set[int]
    is_async: bool
    opened_at: int
    closed_at: int | None = None
    landed: dict[int, int] = field(default_factory=dict)
    """The block of each address at which a load has written."""

    def open_at(self, time: int) -> bool:
        return self.closed_at is None or time < self.closed_at


@dataclass
class RequestRecord:
    text: Text
    prompt_tokens: int
    max_tokens: int
    skips_cache: bool
    computed: range = range(0)
    """The tokens that the model has computed for it since it was last admitted."""
    block_tables: trace.BlockTables = ()
    preempted_at: int = 0
    has_later_turns: bool = False
    """If so, `prompt_tokens` includes the output of the earlier ones."""
    blocks_taken: set[int] = field(default_factory=set)
    """What other requests were given just after this one finished, before any last store."""


class Ledger:
    def __init__(self, subject: Subject, setup: Strict, bench: Bench) -> None:
        self.subject = subject
        self.model = bench.model
        self.trace = bench.trace
        self.device_type = bench.device.torch_device.type
        self.engine = engine = setup if isinstance(setup, EngineSetup) else None
        is_tier = "host-tier" in subject.capabilities
        # On a stage where one group has fewer layers than another, its blocks have unused pages.
        has_gaps = engine and (engine.match_unit or min(engine.stages, len(engine.groups)) > 1)
        self.stores_whole_pages = is_tier and not has_gaps
        self._sized = engine if engine and is_tier and engine.has_a_known_tier else None
        """The set-up, if it tells how the subject's host tier works."""
        self.tiered = self._sized if self.stores_whole_pages else None
        """The same, unless pages may be stored in part."""
        self.requests: dict[str, RequestRecord] = {}
        self.unfinished: dict[str, RequestRecord] = {}
        self.open_grants: dict[str, Grant] = {}
        self.finished: dict[str, trace.Finished] = {}
        self.released: set[str] = set()
        """Finished requests whose blocks a report has freed."""
        self.stored: defaultdict[Page, list[trace.Operation]] = defaultdict(list)
        self.perhaps_unintended: set[Page] = set()
        """Pages read from a block that another request has only just left. The store may be that
        request's last, come too late: a corruption for other rules to find, and not waste."""
        self.unused_hits = 0
        """Lookups that found something and were not followed by a grant."""
        self.had_fault = False
        """Whether a reset or a fault has given the subject a reason to drop or repeat stores."""
        self._grants: defaultdict[int, list[Grant]] = defaultdict(list)
        self._stored_at: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        self._stores_in_order: list[tuple[int, int, Page]] = []
        """When each ran, and when it was launched."""
        self._blocks_wanted = 0
        self._step_ends: list[int] = []
        self._vacated: list[RequestRecord] = []
        """Each request that gave up its blocks as it finished."""
        self._vacated_in_step: list[int] = []

    def grant_at(self, block: int, time: int) -> Grant | None:
        return next((g for g in reversed(self._grants[block]) if g.opened_at < time), None)

    def step_of(self, time: int) -> int:
        return bisect_right(self._step_ends, time)

    def intact_tier(self) -> EngineSetup | None:
        """The set-up, if whatever was stored so far must still be resident."""
        setup = self.tiered
        if setup is None or self.had_fault:
            return None
        # A chunk takes its whole room even if only one of its blocks is real.
        used = len(self._stores_in_order) // (setup.layers * setup.ranks) * setup.blocks_per_chunk
        in_flight = setup.max_running * setup.blocks_for(setup.max_model_len)
        return setup if min(self._blocks_wanted, used + in_flight) <= setup.host_blocks else None

    def tier_with_room(self) -> EngineSetup | None:
        """As `intact_tier`, but also where a block may be stored both in part and whole."""
        setup = self._sized
        has_room = setup and not self.had_fault and 2 * self._blocks_wanted <= setup.host_blocks
        return setup if has_room else self.intact_tier()

    def ended_in_prefill(self, finished: trace.Finished) -> bool:
        record = self.requests.get(finished.request)
        return record is not None and finished.num_tokens <= record.prompt_tokens

    def steps_ago(self, steps: int) -> int:
        return self._step_ends[-steps] if len(self._step_ends) >= steps else 0

    def stored_since(self, time: int) -> list[Page]:
        first = bisect_left(self._stores_in_order, time, key=lambda store: store[0])
        return [
            page for _, launched_at, page in self._stores_in_order[first:] if launched_at > time
        ]

    def was_stored(
        self,
        record: RequestRecord,
        layer: CacheLayer,
        end: int,
        after: int = 0,
        before: int | None = None,
    ) -> bool:
        """Whether this request's page that ends at token `end` left the device in that time."""
        last = end - layer.shards + layer.rank % layer.shards
        times = self._stored_at.get((layer.number, end, record.text.hashes[last]), ())
        return any(after <= time < (before or math.inf) for time in times)

    def _just_finished(self, time: int) -> list[RequestRecord]:
        earliest = self.step_of(time) - _FINAL_STORE_STEPS
        return self._vacated[bisect_left(self._vacated_in_step, earliest) :]

    def _note_taken(self, tables: trace.BlockTables) -> None:
        for record in self._just_finished(self.trace.now):
            record.blocks_taken.update(*tables)

    def _close(self, request: str) -> None:
        self.open_grants.pop(request).closed_at = self.trace.now

    def on_submitted(self, event: trace.Submitted) -> None:
        record = RequestRecord(event.text, event.prompt_tokens, event.max_tokens, event.skips_cache)
        self.requests[event.request] = self.unfinished[event.request] = record
        if self._sized:
            self._blocks_wanted += self._sized.blocks_for(event.prompt_tokens + event.max_tokens)

    def on_appended(self, event: trace.Appended) -> None:
        record = self.requests[event.request]
        record.text, record.prompt_tokens = event.text, event.prompt_tokens
        record.has_later_turns = True
        if self._sized and self._sized.is_one_chain:
            self._blocks_wanted += self._sized.blocks_for(event.prompt_tokens + record.max_tokens)
        else:  # each turn's end is a prompt's end, whose window or state a tier may keep or not
            self.tiered = self._sized = None

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self.unused_hits += bool(event.hit_tokens)

    def on_granted(self, event: trace.Granted) -> None:
        if not event.external_tokens:
            return
        self.unused_hits -= 1
        self._note_taken(event.block_tables)
        end = event.local_tokens + event.external_tokens
        blocks = {
            block
            for layer in self.model.layers
            for first in [0 if layer.is_circular else event.local_tokens // layer.block_size]
            for block in event.block_tables[layer.group][first : -(-end // layer.block_size)]
        }
        grant = Grant(event.request, blocks - {trace.NULL_BLOCK}, event.is_async, self.trace.now)
        self.open_grants[event.request] = grant
        for block in grant.blocks:
            self._grants[block].append(grant)

    def on_forwarded(self, event: trace.Forwarded) -> None:
        self._note_taken(event.block_tables)
        if (grant := self.open_grants.get(event.request)) and not grant.is_async:
            self._close(event.request)
        if record := self.requests.get(event.request):
            start = record.computed.start if record.computed else event.start
            record.computed, record.block_tables = range(start, event.end), event.block_tables

    def on_preempted(self, event: trace.Preempted) -> None:
        record = self.requests[event.request]
        record.preempted_at, record.computed = self.trace.now, range(0)

    def on_finished(self, event: trace.Finished) -> None:
        self.finished[event.request] = event
        self.unfinished.pop(event.request, None)
        if not event.held and (record := self.requests.get(event.request)):
            self._vacated.append(record)
            self._vacated_in_step.append(len(self._step_ends))

    def on_reported(self, event: trace.Reported) -> None:
        self.released.update(r for r in (*event.received, *event.sent) if r in self.finished)
        for request in event.received:
            if request in self.open_grants:
                self._close(request)

    def on_loaded(self, event: trace.Loaded) -> None:
        if grant := self.grant_at(event.block, event.operation.launched_at):
            grant.landed[event.address] = event.block

    def on_stored(self, event: trace.Stored) -> None:
        if event.page is None:
            return
        page = event.page
        for _ in range(event.copies_begun):
            self.stored[page].append(event.operation)
            self._stores_in_order.append((self.trace.now, event.operation.launched_at, page))
        self._stored_at[page.last.layer, page.end, page.last.prefix_hash].append(self.trace.now)
        for record in self._just_finished(event.operation.launched_at):
            for table in record.block_tables:
                if event.block in table and not self._is_at(event.page, record, table, event.block):
                    self.perhaps_unintended.add(event.page)

    @staticmethod
    def _is_at(page: Page, record: RequestRecord, table: Sequence[int], block: int) -> bool:
        """Whether `page` is what this request first put in that block."""
        index = page.last.position // page.block_size
        return page.last.belongs_to(record.text) and table.index(block) == index

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        self.had_fault |= event.external

    def on_restarted(self, event: trace.Restarted) -> None:
        self.had_fault = True
        self._grants.clear()

    def on_copy_failed(self, event: trace.CopyFailed) -> None:
        self.had_fault = True

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._step_ends.append(self.trace.now)
