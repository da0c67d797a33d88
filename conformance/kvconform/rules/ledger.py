"""What several rules need to remember, derived from the trace alone."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from kvconform import trace
from kvconform.core.setups import EngineSetup, Strict
from kvconform.rules.tier.model import TierModel

if TYPE_CHECKING:
    from kvconform.model.cache_layer import CacheLayer
    from kvconform.model.fingerprints import Page, Text
    from kvconform.protocols import Bench, Subject

# A finished request's last store is planned in the next step and may be launched in the one after.
_FINAL_STORE_STEPS = 2
Excuse = Literal["an I/O error", "another model"]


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
    tokens_looked_up: int = 0
    """Its length at its last lookup."""
    finished_at: float = math.inf
    final_length: int = 0

    @property
    def has_completed(self) -> bool:
        return self.final_length >= self.prompt_tokens + self.max_tokens

    @property
    def was_cut_short(self) -> bool:
        """Whether it was preempted, or ended in its prefill."""
        return bool(self.preempted_at) or 0 < self.final_length <= self.prompt_tokens


class Ledger:
    def __init__(
        self, subject: Subject, setup: Strict, bench: Bench, tier_blocks: int | None
    ) -> None:
        self.subject = subject
        self.model = bench.model
        self.trace = bench.trace
        self.device_type = bench.device.torch_device.type
        self.engine = engine = setup if isinstance(setup, EngineSetup) else None
        has_a_tier = "host-tier" in subject.capabilities
        self.tier = TierModel(self, engine if has_a_tier else None, tier_blocks)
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
        self.last_io_error: str | None = None
        self._has_hit_across_models = False
        """Whether a load was granted for a prompt that an engine with another model has begun."""
        self._engines_by_first_token: defaultdict[int, set[int]] = defaultdict(set)
        self.unused_hits = 0
        """Lookups that found something and were not followed by a grant."""
        self._grants: defaultdict[int, list[Grant]] = defaultdict(list)
        self._stored_at: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        self._stores_in_order: list[tuple[int, int, Page]] = []
        """When each ran, and when it was launched."""
        self._step_ends: list[int] = []
        self._vacated: list[RequestRecord] = []
        """Each request that gave up its blocks as it finished."""
        self._vacated_in_step: list[int] = []

    def excuse_for(self, event: trace.Crashed | trace.WrongKV) -> Excuse | None:
        """What has happened that makes it only a warning, under a rule of its own."""
        if self.last_io_error and isinstance(event, trace.Crashed):
            return "an I/O error"
        return "another model" if self._has_hit_across_models else None

    def grant_at(self, block: int, time: int) -> Grant | None:
        return next((g for g in reversed(self._grants[block]) if g.opened_at < time), None)

    def step_of(self, time: int) -> int:
        return bisect_right(self._step_ends, time)

    @property
    def pages_stored(self) -> int:
        return len(self._stores_in_order)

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

    def _engines_that_began(self, event: trace.Granted | trace.Forwarded) -> set[int]:
        """Notes this one among them. Empty unless the engines have different models."""
        if not self.engine or self.engine.second_engine == "same":
            return set()
        engines = self._engines_by_first_token[self.requests[event.request].text.hashes[0]]
        engines.add(self.model.layers_that_hold(event.block_tables)[0].first_block)
        return engines

    def _close(self, request: str) -> None:
        self.open_grants.pop(request).closed_at = self.trace.now

    def on_submitted(self, event: trace.Submitted) -> None:
        record = RequestRecord(event.text, event.prompt_tokens, event.max_tokens, event.skips_cache)
        self.requests[event.request] = self.unfinished[event.request] = record

    def on_appended(self, event: trace.Appended) -> None:
        record = self.requests[event.request]
        record.text, record.prompt_tokens = event.text, event.prompt_tokens
        record.has_later_turns = True

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self.unused_hits += bool(event.hit_tokens)
        if record := self.requests.get(event.request):
            record.tokens_looked_up = event.num_tokens

    def on_granted(self, event: trace.Granted) -> None:
        if not event.external_tokens:
            return
        self.unused_hits -= 1
        self._note_taken(event.block_tables)
        self._has_hit_across_models |= len(self._engines_that_began(event)) > 1
        end = event.local_tokens + event.external_tokens
        uncached = {block for table in event.uncached for block in table}
        blocks = {
            block
            for layer in self.model.layers_that_hold(event.block_tables)
            for first in [0 if layer.is_circular else event.local_tokens // layer.block_size]
            # The blocks after a Mamba state's are scratch for speculative tokens.
            for last in [None if layer.is_state else -(-end // layer.block_size)]
            for position, block in enumerate(event.block_tables[layer.group][:last])
            if position >= first or block in uncached
        }
        grant = Grant(event.request, blocks - {trace.NULL_BLOCK}, event.is_async, self.trace.now)
        self.open_grants[event.request] = grant
        for block in grant.blocks:
            self._grants[block].append(grant)

    def on_forwarded(self, event: trace.Forwarded) -> None:
        self._note_taken(event.block_tables)
        self._engines_that_began(event)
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
        if record := self.unfinished.pop(event.request, None):
            record.finished_at, record.final_length = self.trace.now, event.num_tokens
        if record and not event.held:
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

    def on_io_failed(self, event: trace.IoFailed) -> None:
        self.last_io_error = event.what

    def on_restarted(self, event: trace.Restarted) -> None:
        self._grants.clear()

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._step_ends.append(self.trace.now)
