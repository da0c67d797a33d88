"""What `computed-is-stored` asks of a tier that stores a block only when the device may lose it."""

from __future__ import annotations

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import Checker


class LazyTier:
    """Judges a lazy tier only while a single request runs without a hit. Such a tier looks one step
    ahead in the free queue, and a hit or a second request can take more blocks than that."""

    def __init__(self, checker: Checker, setup: EngineSetup) -> None:
        self._checker, self._ledger, self._setup = checker, checker.ledger, setup
        self._cached: dict[int, tuple[str, int]] = {}
        """For each block that a finished prompt has left, the request and the block's end."""
        self._plans_since_a_free = 0
        self._is_auditing = False

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self._is_auditing = True  # which resets the device's cache before each request

    def on_metadata_built(self, event: trace.MetadataBuilt) -> None:
        self._plans_since_a_free += 1

    def on_preempted(self, event: trace.Preempted) -> None:
        self._plans_since_a_free = 0

    def on_finished(self, event: trace.Finished) -> None:
        self._plans_since_a_free = 0
        record, size = self._ledger.requests.get(event.request), self._setup.largest_block
        if (
            record
            and record.computed
            and not (event.held or event.num_tokens <= record.prompt_tokens)
        ):
            whole = record.block_tables[0][
                : min(record.prompt_tokens, record.computed.stop) // size
            ]
            self._cached |= {block: (event.request, n * size) for n, block in enumerate(whole, 1)}

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        self._cached.clear()

    def on_granted(self, event: trace.Granted) -> None:
        self._take(event.block_tables)

    def _take(self, tables: trace.BlockTables) -> list[tuple[str, int]]:
        return [self._cached.pop(block) for block in tables[0] if block in self._cached]

    def on_forwarded(self, event: trace.Forwarded) -> None:
        ledger, lost = self._ledger, self._take(event.block_tables)
        is_alone = list(ledger.unfinished) == [event.request] and not ledger.open_grants
        if self._is_auditing or not (lost and is_alone):
            return
        computed = ledger.requests[event.request].computed
        had_a_hit = computed.start if computed else event.start
        # This step's own plan came too late, and a step in flight puts a free off by another.
        had_time = self._plans_since_a_free > 1 + self._setup.async_scheduling
        is_intact = ledger.tier.setup and not ledger.tier.why_it_may_have_dropped
        for request, end in lost if had_time and not had_a_hit and is_intact else ():
            self._checker.exercised = True
            if not ledger.was_stored(ledger.requests[request], ledger.model.layers[0], end):
                message = (
                    f"the device gave the block of {request} that ends at token {end} to "
                    f"{event.request}, and the lazy tier had not stored it, although it had time"
                )
                self._checker.fail(message, None, detail="lazy")
