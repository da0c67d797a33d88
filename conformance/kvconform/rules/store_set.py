"""Rules on which pages are stored. They are judged once the case's own workload has drained."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import Checker, HostTierChecker
from kvconform.rules.ledger import Ledger, RequestRecord

if TYPE_CHECKING:
    from kvconform.model.cache_layer import CacheLayer
    from kvconform.model.fingerprints import Page

_DRAFTS = "with drafts, which pages belong in the tier is up to the release"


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


def _intended_stores(ledger: Ledger) -> Iterator[tuple[Page, list[trace.Operation]]]:
    return (item for item in ledger.stored.items() if item[0] not in ledger.perhaps_unintended)


def _stored_twice(checker: Checker) -> Iterator[tuple[Page, trace.Operation]]:
    ledger = checker.ledger
    setup = ledger.intact_tier()
    for page, stores in _intended_stores(ledger):
        if len(stores) == 1:
            continue
        if setup is None:
            checker.exempt("a page was stored again, but may have been evicted or reset")
        elif setup.draft_tokens:
            # A drafter's KV depends on later tokens, so equal pages may have other keys.
            checker.exempt(_DRAFTS)
        # Chunks that differ only at their end rightly repeat the rest: the earlier blocks, and
        # under context parallelism the pages of the ranks that do not hold the last token.
        elif (page.last.position + 1) % (page.block_size * setup.blocks_per_chunk) == 0:
            yield page, stores[1]


def _survived_abort(record: RequestRecord, layer: CacheLayer, end: int, chunk: int) -> bool:
    """Whether the device still had the whole chunk once its request's frontier was final."""
    first, last = (end - chunk) // layer.block_size, end // layer.block_size
    first_live = (record.computed.stop - (layer.window or 0) + 1) // layer.block_size
    blocks = record.block_tables[layer.group][first:last]
    return first >= first_live and record.blocks_taken.isdisjoint(blocks)


class StoresAreReachable(HostTierChecker):
    """No chunk is stored twice, and a sliding-window chunk is stored only if it ends an aligned
    segment, a prompt or a finished request, however the prefill was chunked."""

    name, consequence = "stores-are-reachable", "waste"

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        ledger, setup = self.ledger, self.ledger.tiered
        if setup is None:
            return
        self.exercised |= bool(ledger.stored) and not setup.draft_tokens
        if ledger.perhaps_unintended:
            self.exempt("a store may have been the last of a request that had just left its block")
        for page, stores in _intended_stores(ledger):
            # A drafter's hit looks a little past its window, by how much is up to the release.
            if not _is_tail(page, setup) or self._ends_a_request(page, setup):
                continue
            if setup.draft_tokens:
                self.exempt(_DRAFTS)
            else:
                self.fail(
                    f"{_describe(page, ledger)} were stored, but no lookup can ask for them",
                    stores[0].site,
                    f"hits end at multiples of {_segment(setup)} tokens",
                )
        for page, store in _stored_twice(self):
            if not _is_tail(page, setup):
                self.fail(f"{_describe(page, ledger)} were stored again while resident", store.site)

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


class TailStoredOnce(HostTierChecker):
    """The window before a prompt's end, or before the point where its prefill was aborted, is
    never stored twice while resident. If claimed, it is also stored at least once, given room on
    the host and the device, retention off, and no reset or fault."""

    name, consequence = "tail-stored-once", "waste"

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        ledger, setup = self.ledger, self.ledger.intact_tier()
        if setup is None:
            if ledger.tiered and "window" in ledger.tiered.kinds:
                self.exempt("a tail may have been evicted, or dropped after a reset or a fault")
            return
        self.exercised |= not setup.draft_tokens and any(_is_tail(p, setup) for p in ledger.stored)
        for page, store in _stored_twice(self):
            if _is_tail(page, setup):
                self.fail(f"{_describe(page, ledger)} were stored again while resident", store.site)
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
