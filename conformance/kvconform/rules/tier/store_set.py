"""Rules on which pages are stored, and how often."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.ledger import Ledger, RequestRecord
from kvconform.rules.tier.checker import TierChecker
from kvconform.rules.tier.model import DRAFTS, FAULT

if TYPE_CHECKING:
    from kvconform.model.cache_layer import CacheLayer
    from kvconform.model.fingerprints import Page


def _in_window_before(page: Page, boundary: int, setup: EngineSetup) -> bool:
    """Whether a hit that ends at `boundary` may load the chunk that holds this page."""
    chunk = page.block_size * setup.blocks_per_chunk
    chunks_back = boundary // chunk - (page.end - 1) // chunk
    return page.window is not None and 0 < chunks_back <= -(-page.window // chunk)


def _segment(setup: EngineSetup) -> int:
    """The tokens in a full-attention chunk, at whose end a hit may stop."""
    groups = [group for group in setup.groups if not group.window] or setup.groups
    return min(group.block_size for group in groups) * setup.blocks_per_chunk


def _is_tail(page: Page, setup: EngineSetup) -> bool:
    """Whether this is a window page that no hit at an aligned boundary can use."""
    chunk, segment = page.block_size * setup.blocks_per_chunk, _segment(setup)
    chunk_end = -(-page.end // chunk) * chunk
    next_boundary = -(-chunk_end // segment) * segment
    return page.window is not None and not _in_window_before(page, next_boundary, setup)


def _describe(page: Page, ledger: Ledger) -> str:
    owner = next(n for n, r in ledger.requests.items() if page.last.belongs_to(r.text))
    tokens = f"{page.end - page.block_size}-{page.end - 1}"
    return f"{owner}'s tokens {tokens} of layer {page.last.layer}"


class _StoresOnce(TierChecker):
    """Judges a second store at the end of the step in which it ran."""

    judges_tails: ClassVar[bool]

    def setup(self) -> None:
        self._stored_again: list[Page] = []

    def on_stored(self, event: trace.Stored) -> None:
        if event.page and len(self.ledger.stored.get(event.page, ())) + event.copies_begun > 1:
            self._stored_again.append(event.page)

    def on_step_ended(self, event: trace.StepEnded | trace.AuditBegan) -> None:
        pages, self._stored_again = self._stored_again, []
        setup, ledger = None if self.is_auditing else self.known_setup, self.ledger
        for page in pages:
            is_own = setup and _is_tail(page, setup) == self.judges_tails
            if not (setup and is_own) or page in ledger.perhaps_unintended:
                continue
            first, second = ledger.stored[page][-2:]
            # A drafter's KV depends on later tokens, so equal pages may have other keys.
            reason = DRAFTS if setup.draft_tokens else self.tier.why_it_may_have_dropped
            if reason or first.launched_at < self.tier.trusted_since:
                self.exempt(reason or FAULT)
            # Chunks that differ only at their end rightly repeat the rest: the earlier blocks, and
            # under context parallelism the pages of the ranks that do not hold the last token.
            elif (page.last.position + 1) % (page.block_size * setup.blocks_per_chunk) == 0:
                self.fail(
                    f"{_describe(page, ledger)} were stored again while resident", second.site
                )

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self.on_step_ended(event)
        super().on_audit_began(event)


def _survived_abort(record: RequestRecord, layer: CacheLayer, end: int, chunk: int) -> bool:
    """Whether the device still had the whole chunk once its request's frontier was final."""
    first, last = (end - chunk) // layer.block_size, end // layer.block_size
    first_live = (record.computed.stop - (layer.window or 0) + 1) // layer.block_size
    blocks = record.block_tables[layer.group][first:last]
    return first >= first_live and record.blocks_taken.isdisjoint(blocks)


class StoresAreReachable(_StoresOnce):
    """No offload chunk is stored twice, and a sliding-window chunk is stored only if a lookup can
    ask for it. That is so if the chunk lies in the window before an aligned boundary, the end of a
    prompt or the end of a finished request, however the prefill was chunked."""

    name, consequence = "stores-are-reachable", "waste"
    judges_tails = False

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        super().on_audit_began(event)
        ledger, setup = self.ledger, self.known_setup
        if setup is None:
            return
        self.exercised |= bool(ledger.stored) and not setup.draft_tokens
        if ledger.perhaps_unintended:
            self.exempt("a store may have been the last of a request that had just left its block")
        for page, stores in ledger.stored.items():
            # A drafter's hit looks a little past its window, by how much is up to the release.
            is_a_tail = _is_tail(page, setup) and page not in ledger.perhaps_unintended
            if not is_a_tail or self._ends_a_request(page, setup):
                continue
            if setup.draft_tokens:
                self.exempt(DRAFTS)
            else:
                self.fail(
                    f"{_describe(page, ledger)} were stored, but no lookup can ask for them",
                    stores[0].site,
                    f"hits end at multiples of {_segment(setup)} tokens",
                )

    def _ends_a_request(self, page: Page, setup: EngineSetup) -> bool:
        for name, record in self.ledger.requests.items():
            ends = [record.prompt_tokens]
            if finished := self.ledger.finished.get(name):
                # The last token is sampled but never computed; either count may be the horizon.
                ends += [finished.num_computed_tokens, finished.num_tokens, finished.num_tokens - 1]
            in_tail = any(_in_window_before(page, end, setup) for end in ends)
            if in_tail and page.last.belongs_to(record.text):
                return True
        return False


class TailStoredOnce(_StoresOnce):
    """The sliding window before the end of a prompt, or before the point where a prefill was
    aborted, is not stored again while the CPU tier still holds it. If the connector claims this
    rule, that window must also be stored at least once, provided that the CPU and the GPU have
    room, `retention` is off, and there was no reset or fault."""

    name, consequence = "tail-stored-once", "waste"
    judges_tails = True

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        super().on_audit_began(event)
        ledger, setup = self.ledger, self.known_setup
        if not setup or "window" not in setup.kinds:
            return
        if reason := FAULT if self.tier.trusted_since else self.tier.why_it_may_have_dropped:
            self.exempt(reason)
            return
        self.exercised |= not setup.draft_tokens and any(_is_tail(p, setup) for p in ledger.stored)
        may_skip = setup.retention or setup.lazy or setup.draft_tokens
        for name, record in ledger.requests.items() if self.name in ledger.subject.claims else ():
            if may_skip:
                self.exempt("with retention, lazy stores or drafts, a tail need not be stored")
            elif record.preempted_at:
                self.exempt("a preemption took the tail's blocks away without notice")
            else:
                self._require_tail(name, record, setup)

    def _require_tail(self, name: str, record: RequestRecord, setup: EngineSetup) -> None:
        horizon = min(record.computed.stop, record.prompt_tokens)
        for layer in self.ledger.model.layers:
            if layer.window is None:
                continue
            chunk = layer.block_size * setup.blocks_per_chunk
            first = max(record.computed.start, horizon - layer.window + 1)
            for end in range(first // chunk * chunk + chunk, horizon + 1, chunk):
                if horizon < record.prompt_tokens and not _survived_abort(
                    record, layer, end, chunk
                ):
                    self.exempt("the device had lost the tail of an aborted prefill")
                    continue
                self.exercised = True
                if not self.ledger.was_stored(record, layer, end):
                    self.fail(
                        f"{name}'s prefill ended at token {horizon}, but the window chunk of "
                        f"layer {layer.number} that ends at {end} was never stored",
                        None,
                    )
