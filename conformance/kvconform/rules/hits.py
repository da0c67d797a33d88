"""Rules on hits that should have come, for subjects whose host tier the set-up describes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import HostTierChecker
from kvconform.rules.lazy_tier import LazyTier
from kvconform.rules.ledger import RequestRecord
from kvconform.rules.victims import Victims


class StoresAreReusable(HostTierChecker):
    """A prompt is hit up to the last aligned boundary for which all was stored and had no reason
    to be evicted. With a drafter, one segment less will do. A disk tier serves what the host tier
    before it has evicted, whatever resets and faults came before the store."""

    name, consequence = "stores-are-reusable", "waste"
    _audit_began_at: int | None = None

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self._audit_began_at = self.ledger.trace.now  # no earlier store is in flight from here on

    def _is_whole(self, record: RequestRecord, boundary: int) -> bool:
        return all(
            self.ledger.was_stored(record, layer, end, before=self._audit_began_at)
            for layer in self.ledger.model.layers
            for end in range(boundary, 0, -layer.block_size)
            if (end == boundary if layer.is_state else end > boundary - (layer.window or boundary))
        )

    def _has_a_fork(self, record: RequestRecord) -> bool:
        """With a drafter, a fork's last shared page has the same bytes here, but another key."""
        tokens = record.text.tokens
        others = (other.text.tokens for other in self.ledger.requests.values())
        return any(other[0] == tokens[0] and other != tokens for other in others)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        is_due = self._audit_began_at and self.ledger.tiered and not event.local_tokens
        if not (is_due and isinstance(event.hit_tokens, int)):
            return
        if (setup := self.ledger.intact_tier()) is None:
            self.exempt("the prompt may have been evicted, or dropped after a reset or a fault")
            return
        record, step = self.ledger.requests[event.request], setup.alignment
        if setup.draft_tokens and self._has_a_fork(record):
            self.exempt("with drafts, a fork's last shared page has another key")
            return
        # A drafter's KV at a block's end depends on what follows, so vLLM backs off from there.
        slack = step if setup.draft_tokens else 0
        for expected in range((event.num_tokens - 1) // step * step - slack, 0, -step):
            if self._is_whole(record, expected) and self._is_whole(record, expected + slack):
                self.exercised = True
                if event.hit_tokens < expected:
                    message = (
                        f"{expected + slack} tokens of {event.request} were stored, yet it hit "
                        f"{event.hit_tokens}"
                    )
                    self.fail(message, event.site, detail="short" if event.hit_tokens else "miss")
                return

    def on_disk_probed(self, event: trace.DiskProbed) -> None:
        self.exercised = True
        if event.hit_tokens < event.tokens:
            message = (
                f"{event.tokens} tokens of {event.request} were stored and had left the host "
                f"tier, but the disk tier served {event.hit_tokens}"
            )
            self.fail(message, None, detail="disk")


@dataclass
class _Due:
    end: int
    not_before: int
    """Only a store from this time on counts."""
    passes: int = 0


class ComputedIsStored(HostTierChecker):
    """A tier that stores eagerly, and has room, stores each aligned full-attention segment that a
    request computes: within six of its steps, or when it completes. So what a finished request has
    stored does not depend on the token budget, and what was evicted is stored again. A lazy tier
    stores a finished prompt's block before the device evicts it, given a step in which to. Of a
    prompt that runs alone and is longer than an eager tier, the tier gets as much as fits. If
    the tier stores only on preemption, a preempted request must resume from it instead."""

    name, consequence = "computed-is-stored", "waste"
    _PATIENCE = 6
    _IN_FLIGHT_STEPS = 4
    _steps_since_a_hold = math.inf

    def setup(self) -> None:
        self._due: dict[str, list[_Due]] = {}
        self._had_room: dict[str, list[_Due]] = {}
        """What was due when the engine last fell idle, which no later request can crowd out."""
        self._missed: dict[str, tuple[int, int]] = {}
        """For each request, the segment at which its last lookup stopped, and since when a store
        of it could have been under way."""
        self._ran_in_step: dict[str, RequestRecord] = {}
        """These need room in the tier even if the step finished them."""
        setup = self.ledger.tiered
        if setup and setup.lazy and setup.is_one_chain and not setup.draft_tokens:
            self.ledger.trace.subscribe(LazyTier(self, setup))
        setup = self.ledger.engine if self.ledger.stores_whole_pages else None
        spills = setup and setup.store_trigger == "on_preemption"
        if setup and spills and setup.is_one_chain and not setup.draft_tokens:
            self.ledger.trace.subscribe(Victims(self, setup))

    @property
    def _setup(self) -> EngineSetup | None:
        setup = self.ledger.tiered
        if setup is None or setup.lazy or setup.draft_tokens or self.ledger.had_fault:
            return None
        return setup

    def why_not_judged(self, setup: EngineSetup) -> str | None:
        if setup.draft_tokens:
            return "with drafts, which pages belong in the tier is up to the release"
        if setup.lazy:
            return "a lazy tier is judged only while one request runs, with one group and no hit"
        return "a reset or a fault gave a reason to drop the store" * self.ledger.had_fault or None

    @property
    def _may_have_late_stores(self) -> bool:
        """A store that was held keeps its room until it is reported, however early it began."""
        return self._steps_since_a_hold < self._IN_FLIGHT_STEPS

    def on_submitted(self, event: trace.Submitted) -> None:
        if event.to_an_idle_engine:
            self._had_room, self._due = self._had_room | self._due, {}

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._missed.pop(event.request, None)
        setup = self._setup
        if setup and isinstance(event.hit_tokens, int) and setup.blocks_for(setup.alignment) == 1:
            end = event.local_tokens + event.hit_tokens + setup.alignment
            may_hit = not self.ledger.requests[event.request].skips_cache
            if may_hit and end < event.num_tokens and not self._may_have_late_stores:
                self._missed[event.request] = end, self.ledger.steps_ago(self._IN_FLIGHT_STEPS)

    def _room_if_alone(self, request: str, setup: EngineSetup) -> int:
        """In tokens. Any other request might pin a part of the tier, even while it waits."""
        is_alone = (self.ledger.unfinished | self._ran_in_step).keys() == {request}
        is_known = setup.is_one_chain and setup.stores_each_block_once
        return setup.host_segments * setup.alignment if is_alone and is_known else 0

    def _fits_beside_the_rest(self, setup: EngineSetup) -> bool:
        ledger, since = self.ledger, self.ledger.steps_ago(self._IN_FLIGHT_STEPS)
        running = [r for r in (ledger.unfinished | self._ran_in_step).values() if r.computed]
        lengths = [r.prompt_tokens + r.max_tokens * setup.offload_decode for r in running]
        for request, due in self._due.items():
            if due and self._room_if_alone(request, setup):
                lengths = [due[-1].end]
        others = {
            (page.last.prefix_hash, page.end)
            for page in ledger.stored_since(since)
            if not any(page.last.belongs_to(record.text) for record in running)
        }
        needed = sum(map(setup.blocks_for, lengths)) + len(others)
        return not ledger.open_grants and needed <= setup.host_blocks

    def on_forwarded(self, event: trace.Forwarded) -> None:
        setup, record = self._setup, self.ledger.requests.get(event.request)
        if setup is None or record is None or event.request in self.ledger.finished:
            return
        self._ran_in_step[event.request] = record
        due = self._due.setdefault(event.request, [])
        for item in due:
            item.passes += self._steps_since_a_hold > 0
        self._judge(event.request, [item for item in due if item.passes > self._PATIENCE])
        due[:] = [item for item in due if item.passes <= self._PATIENCE]
        step = setup.alignment
        limit = event.end if setup.offload_decode else min(event.end, record.prompt_tokens)
        missed, since = self._missed.get(event.request, (0, 0))
        room = self._room_if_alone(event.request, setup)
        for end in range(event.start // step * step + step, limit + 1, step):
            if end == missed or end <= room or self.ledger.intact_tier():
                due.append(_Due(end, since if end == missed else 0))

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._steps_since_a_hold = 0 if event.holding else self._steps_since_a_hold + 1
        setup = self._setup if any(self._due.values()) else None
        crowded = None if self.ledger.intact_tier() else setup
        if crowded and (self._may_have_late_stores or not self._fits_beside_the_rest(crowded)):
            self.exempt("the tier may have had no room")
            self._due.clear()
        self._ran_in_step.clear()

    def on_preempted(self, event: trace.Preempted) -> None:
        self._due.pop(event.request, None)

    def on_finished(self, event: trace.Finished) -> None:
        if record := self.ledger.requests.get(event.request):
            completed = event.num_tokens >= record.prompt_tokens + record.max_tokens
            due = self._due.get(event.request, []) if completed else []
            self._due[event.request] = [item for item in due if item.end <= record.prompt_tokens]

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        for request, due in (self._had_room | self._due).items():
            self._judge(request, due)

    def _judge(self, request: str, due: list[_Due]) -> None:
        ledger, record = self.ledger, self.ledger.requests[request]
        full = [layer for layer in ledger.model.layers if not (layer.window or layer.is_state)]
        if due and not self._setup:
            self.exempt("a reset or a fault gave a reason to drop the store")
        for item in due if self._setup and full else ():
            self.exercised = True
            if not ledger.was_stored(record, full[0], item.end, after=item.not_before):
                when = "it completed" if request in ledger.finished else f"{item.passes} more steps"
                again = " again" * ledger.was_stored(record, full[0], item.end)
                message = (
                    f"{request} computed its tokens up to {item.end}, which the tier lacked, but "
                    f"after {when} they had not been stored{again}"
                )
                self.fail(message, None, detail="evicted" if again else "")


class MatchesLocalHits(HostTierChecker):
    """Where the device's prefix cache has served a prompt, so does an eager tier with room, once
    the device has lost it. That takes the window or the state there. A tier need not store a
    state from within a block, but if it does, it needs that partial block's KV too."""

    name, consequence = "matches-local-hits", "waste"
    _is_auditing = False

    def setup(self) -> None:
        self._served: set[tuple[int, int]] = set()
        """The length and the prefix hash of each local hit."""
        self._not_yet_run: set[str] = set()
        """Requests that have had neither a load nor a pass."""

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self._is_auditing = True

    def _was_cut_short(self, request: str) -> bool:
        record, finished = self.ledger.requests[request], self.ledger.finished.get(request)
        return bool(record.preempted_at or (finished and self.ledger.ended_in_prefill(finished)))

    def _was_due(self, end: int, prefix_hash: int) -> bool:
        """Whether all who may have computed it did so in a prompt, and undisturbed."""
        return all(
            not (self._was_cut_short(name) or record.has_later_turns)
            and end <= record.prompt_tokens
            for name, record in self.ledger.requests.items()
            if record.text.hashes[end - 1] == prefix_hash
            and end <= record.prompt_tokens + record.max_tokens
        )

    def _has_the_state(self, record: RequestRecord, end: int) -> bool:
        states = (layer for layer in self.ledger.model.layers if layer.is_state)
        return any(self.ledger.was_stored(record, layer, end) for layer in states)

    @property
    def _setup(self) -> EngineSetup | None:
        setup = self.ledger.tier_with_room()
        return None if setup is None or setup.lazy or setup.draft_tokens else setup

    def why_not_judged(self, setup: EngineSetup) -> str | None:
        return None if self._setup else "the tier is lazy, has drafts, or may have lost the prompt"

    def _note_a_local_hit(self, request: str, tokens: int) -> None:
        setup, record = self._setup, self.ledger.requests.get(request)
        if setup and record and tokens and not self._is_auditing:
            unit = setup.hit_unit if setup.blocks_per_chunk == 1 else setup.alignment
            if tokens % unit == 0:
                self._served.add((tokens, record.text.hashes[tokens - 1]))

    def on_granted(self, event: trace.Granted) -> None:
        if event.external_tokens:
            self._not_yet_run.discard(event.request)

    def on_forwarded(self, event: trace.Forwarded) -> None:
        # A connector is told of whole blocks only, so a partial one shows in where the pass starts.
        if event.request in self._not_yet_run:
            self._not_yet_run.remove(event.request)
            self._note_a_local_hit(event.request, event.start)

    def on_submitted(self, event: trace.Submitted) -> None:
        self._not_yet_run.add(event.request)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._note_a_local_hit(event.request, event.local_tokens)
        setup, record = self._setup, self.ledger.requests.get(event.request)
        hit = event.hit_tokens
        if not (setup and record and self._is_auditing and isinstance(hit, int)):
            return
        for end, key in () if event.local_tokens else sorted(self._served, reverse=True):
            is_asked_for = end < event.num_tokens and record.text.hashes[end - 1] == key
            is_partial = end % setup.largest_block
            is_taken_on = is_asked_for and (not is_partial or self._has_the_state(record, end))
            if is_taken_on and not self._was_due(end, key):
                self.exempt("what the device served was computed in an output, or cut short")
            elif is_taken_on:
                self.exercised = True
                if hit < end:
                    message = (
                        f"the device had served the first {end} tokens of {event.request}, "
                        f"but the tier then hit {hit}"
                    )
                    self.fail(message, event.site, detail="partial" if is_partial else "")
