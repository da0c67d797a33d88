"""The rule that what was computed gets stored. It is judged whenever the engine is idle."""

from __future__ import annotations

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.ledger import RequestRecord
from kvconform.rules.tier.checker import TierChecker
from kvconform.rules.tier.lazy import LazyTier
from kvconform.rules.tier.model import DRAFTS, FAULT, FULL, is_one_chain
from kvconform.rules.tier.victims import Victims

# A store is planned, launched and reported within so many steps, and a decode step is one token.
_STEPS_IN_FLIGHT = 4
_LAST_OUTPUT_TOKENS = 7


class ComputedIsStored(TierChecker):
    """If the CPU tier stores eagerly and has room, it must store every whole full-attention chunk
    that a completed request has computed, except for the last few output tokens. So the token
    budget does not change what is stored, and an evicted chunk is stored again. If the only running
    prompt exceeds the CPU tier, the prefix that fits must be stored. A lazy tier must store a
    finished prompt's block before the GPU evicts the block, if it had a step in which to do so. If
    the tier stores only on preemption, a preempted request must resume from the tier."""

    name, consequence = "computed-is-stored", "waste"

    def setup(self) -> None:
        self._lookups: dict[str, tuple[int, int]] = {}
        """For each request's last lookup, its time, and since when a store may then have run."""
        setup = self.ledger.engine if self.tier.stores_whole_pages else None
        if setup and is_one_chain(setup) and not setup.draft_tokens:
            if setup.store_trigger == "on_preemption":
                self.ledger.trace.subscribe(Victims(self, setup))
            elif setup.lazy and self.tier.setup:
                self.ledger.trace.subscribe(LazyTier(self, setup))

    def on_looked_up(self, event: trace.LookedUp) -> None:
        since = max(self.tier.period.began_at, self.ledger.steps_ago(_STEPS_IN_FLIGHT))
        self._lookups[event.request] = self.ledger.trace.now, since

    def on_submitted(self, event: trace.Submitted) -> None:
        if event.to_an_idle_engine and not self.is_auditing:
            self._judge_the_period()

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self._judge_the_period()
        super().on_audit_began(event)

    def _judge_the_period(self) -> None:
        setup, period = self.known_setup, self.tier.period
        if not setup or setup.lazy:
            return
        if setup.draft_tokens or self.tier.had_a_fault:
            self.exempt(DRAFTS if setup.draft_tokens else FAULT)
            return
        for name, record in period.requests.items():
            if record.has_completed and name in self._lookups:
                times = (period.began_at,) * 2 if period.had_a_hold else self._lookups[name]
                self._judge(name, record, setup, *times)

    def _room_for(self, record: RequestRecord, looked_up_at: int, since: int) -> int:
        """How many of the request's tokens the tier could take without evicting what is pinned."""
        tier, wanted = self.tier, self.tier.tokens_to_store(record)
        assert tier.setup
        if not tier.why_it_may_have_dropped:
            return wanted
        size = tier.setup.alignment
        beside = [r for r in tier.period.requests.values() if r.finished_at > looked_up_at]
        late = {
            page.last.prefix_hash
            for page in self.ledger.stored_since(since)
            if not any(page.last.belongs_to(other.text) for other in beside)
        }
        needed = len(late) + sum(tier.tokens_to_store(other) // size for other in beside)
        is_alone = len(beside) == 1 and not late
        has_room = tier.has_exact_room and (is_alone or needed <= tier.segments)
        return min(wanted, tier.segments * size) if has_room else 0

    def _judge(
        self, name: str, record: RequestRecord, setup: EngineSetup, looked_up_at: int, since: int
    ) -> None:
        ledger, size, computed = self.ledger, setup.alignment, record.computed
        last = min(computed.stop, max(record.prompt_tokens, computed.stop - _LAST_OUTPUT_TOKENS))
        if not (room := self._room_for(record, looked_up_at, since)):
            self.exempt(FULL)
        # The lookup stopped at the first segment that was computed, so the tier lacked that one.
        first = computed.start // size * size + size
        shows_a_miss = setup.blocks_for(size) == 1 and not record.skips_cache
        missed = first if shows_a_miss and first < record.tokens_looked_up else None
        full = [layer for layer in ledger.model.layers if not (layer.window or layer.is_state)]
        for end in range(first, min(last, room) + 1, size) if full else ():
            self.exercised = True
            if not ledger.was_stored(record, full[0], end, since if end == missed else 0):
                again = " again" * ledger.was_stored(record, full[0], end)
                message = (
                    f"{name} computed its tokens up to {end}, which the tier lacked, but after it "
                    f"completed they had not been stored{again}"
                )
                self.fail(message, None, detail="evicted" if again else "")
