"""The fake model: writes fingerprints into the KV cache and checks all that it reads back."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvconform.model import lossy
from kvconform.model.cache_layer import CacheLayer, renumbered, renumbered_tables
from kvconform.model.fingerprints import REJECTED, VOCAB_SIZE, WORD_BYTES, Fingerprint, Page, Text
from kvconform.protocols import DeviceSession, Mismatch, Run
from kvconform.trace import KV_APPEND, BlockTables, Forwarded, Span, Trace, WrongKV


class Work(NamedTuple):
    """Compute a request's tokens `start` to `end`."""

    request: str
    start: int
    end: int
    block_tables: BlockTables
    drafts: int = 0
    """How many of the last tokens are a drafter's guesses."""
    rejected: int = 0
    """How many of those are wrong."""
    state_offset: int = 0
    """How far beyond the running column the last step left the state that it accepted."""
    keeps_each_state: bool = True
    """Whether Mamba layers keep the state after each speculative token, or only the last."""

    @property
    def valid_end(self) -> int:
        return self.end - self.rejected


_NEAR_MISS = "; the values are close to the right ones, so if the store quantises, set lossy = true"

LayerHook = Callable[[CacheLayer], object]
_Read = tuple[Run, int, Work]


def page_bytes(largest_block: int) -> int:
    """The smallest page that gives each slot a word. vLLM needs all groups' pages equal."""
    return largest_block * WORD_BYTES


def _rejected(size: int) -> bytes:
    return REJECTED * (size // WORD_BYTES)


class Model:
    def __init__(
        self,
        device: DeviceSession,
        trace: Trace,
        nonce: int = 0,
        dtype: str = "float16",
        is_lossy: bool = False,
    ) -> None:
        self.nonce = nonce
        """Part of every fingerprint. A real device hands out memory that still holds an earlier
        example's bytes, and those must not pass for the right ones."""
        self.texts: dict[str, Text] = {}
        self.layers: Sequence[CacheLayer] = ()
        self.epoch = 0
        """Goes up when the weights change, which makes all older KV wrong."""
        self.judges_by_tokens = False
        """Once a synchronous load may have failed, a pass may rightly read garbage. It then
        samples a wrong token, which the engine must not hand out."""
        self._owners: dict[tuple[int, int], Text] = {}
        self._spoilt: dict[tuple[str, int], WrongKV] = {}
        self._wrongly_sampled: dict[str, WrongKV] = {}
        self._device = lossy.SignCoded(device, dtype) if is_lossy else device
        self._dtype, self._is_lossy = dtype, is_lossy
        self.peek = self._device.peek
        self._trace = trace
        self._page_starts: list[int] = []
        self._pages: dict[int, tuple[int, int, int]] = {}
        """The block, the rank and the size at each page's address."""

    def add_text(self, text: Text) -> None:
        self.texts[text.owner] = text
        # The first request with a prefix is named as its owner.
        for key in enumerate(text.hashes):
            self._owners.setdefault(key, text)

    def bind(self, layers: Sequence[CacheLayer]) -> None:
        self.layers = layers
        self._numbered = {layer.number: layer for layer in layers}
        for layer in layers:
            self._device.expose(layer.tensor)
        self._pages = {
            page: (renumbered(block, layer.first_block), layer.rank, layer.page_bytes)
            for layer in layers
            for block, page in enumerate(layer.pages)
        }
        self._page_starts = sorted(self._pages)

    def layers_that_hold(self, tables: BlockTables) -> list[CacheLayer]:
        """Those of the engine whose blocks these are."""
        highest = max((block for table in tables for block in table), default=0)
        first = max(layer.first_block for layer in self.layers if layer.first_block <= highest)
        return [layer for layer in self.layers if layer.first_block == first]

    def rejected_drafts(self, request: str, start: int, drafts: int, is_new: bool) -> int:
        """Follows from the text. A new request's drafts are only padding."""
        return drafts - (0 if is_new else self.texts[request].draft_seed(start)) % (drafts + 1)

    def next_tokens(self, work: Work) -> list[int]:
        """The accepted drafts and one token more."""
        return self.texts[work.request].tokens[work.end - work.drafts : work.valid_end + 1]

    def sample(self, work: Work) -> list[int]:
        """Call it after the pass has run. If that read garbage, the tokens are wrong."""
        tokens = self.next_tokens(work)
        if cause := self._spoilt.pop((work.request, work.end), None):
            self._wrongly_sampled[work.request] = cause
            return [token % (VOCAB_SIZE - 1) + 1 for token in tokens]
        return tokens

    def explain_wrong_token(self, request: str) -> WrongKV:
        if cause := self._wrongly_sampled.get(request):
            return WrongKV(f"{cause.description}, and was given the result", cause.last_writer)
        return WrongKV(f"{request} was given tokens that the model did not sample", None)

    def forward(
        self,
        batch: Sequence[Work],
        before_attention: LayerHook | None = None,
        around_attention: Callable[[Callable[[], None], str], None] | None = None,
        layers: Sequence[CacheLayer] | None = None,
        is_last_rank: bool = True,
    ) -> None:
        """Launch one pass on the current stream. As in vLLM, an attention layer writes before it
        waits, and the other layers call no hook. `around_attention` gets what launches the
        attention, and the layer's name."""
        for layer in layers or self.layers:
            if layer.is_state:
                self._recur(layer, batch)
                continue
            if layer.is_circular:
                self._rotate(layer, batch)
                continue
            self._write(layer, batch)
            if before_attention:
                before_attention(layer)
            if around_attention and layer.calls_hooks:
                around_attention(functools.partial(self._attend, layer, batch), layer.name)
            else:
                self._attend(layer, batch)
        for work in batch if is_last_rank else ():
            tables = renumbered_tables(work.block_tables, (layers or self.layers)[0].first_block)
            self._trace.emit(Forwarded(work.request, work.start, work.valid_end, tables))

    def verify(self, work: Work) -> None:
        """Read the KV before `work.end` as attention would, and write nothing."""
        for layer in self.layers:
            self._attend(layer, [work])

    def _runs(self, layer: CacheLayer, work: Work, start: int, end: int) -> list[tuple[Run, int]]:
        table = work.block_tables[layer.group]
        return layer.runs(self.texts[work.request], self.epoch, table, start, end)

    def _write(self, layer: CacheLayer, batch: Sequence[Work]) -> None:
        appends: list[Run] = []
        fresh: list[Run] = []
        for work in batch:
            is_begun = work.start % layer.block_size
            column = 0 if layer.is_circular else work.start // layer.block_size
            begun = work.block_tables[layer.group][column] if is_begun else -1
            for run, block in self._runs(layer, work, work.start, work.valid_end):
                (appends if block == begun else fresh).append(run)
            guesses = self._runs(layer, work, work.valid_end, work.end) if work.rejected else ()
            for (address, data), block in guesses:
                (appends if block == begun else fresh).append((address, _rejected(len(data))))
        for label, runs in ((KV_APPEND, appends), ("the KV write", fresh)):
            if runs:
                self._device.write(f"{label} of layer {layer.number}", runs)

    def _attend(self, layer: CacheLayer, batch: Sequence[Work]) -> None:
        reads: list[_Read] = []
        for work in batch:
            first = layer.first_token_read(work.start)
            reads += [(*found, work) for found in self._runs(layer, work, first, work.valid_end)]
        self._check(f"the attention of layer {layer.number}", layer, reads)

    def _rotate(self, layer: CacheLayer, batch: Sequence[Work]) -> None:
        """Reads what earlier passes left of its first block, and leaves its own last block."""
        self._attend(layer, [work._replace(end=work.start) for work in batch])
        last = [w._replace(start=max(w.start, layer.first_token_read(w.end - 1))) for w in batch]
        self._write(layer, last)

    def _recur(self, layer: CacheLayer, batch: Sequence[Work]) -> None:
        """The state runs in the column of the step's last token. With drafts, the state after
        each token goes one column further on, so that the accepted one can be picked later."""
        reads: list[_Read] = []
        writes = []
        for work in batch:
            text, column = self.texts[work.request], (work.end - 1) // layer.block_size
            blocks = work.block_tables[layer.group][column:]
            if work.start:
                block, state = blocks[work.state_offset], layer.state(text, self.epoch, work.start)
                reads.append(((layer.pages[block], state), block, work))
            first = work.end - work.drafts * work.keeps_each_state
            for block, seen in zip(blocks, range(first, work.end + 1), strict=False):
                state = layer.state(text, self.epoch, seen)
                is_valid = seen <= work.valid_end
                writes.append((layer.pages[block], state if is_valid else _rejected(len(state))))
        self._check(f"the state read of layer {layer.number}", layer, reads)
        self._device.write(f"the state write of layer {layer.number}", writes)

    def _check(self, label: str, layer: CacheLayer, reads: Sequence[_Read]) -> None:
        def report(mismatch: Mismatch) -> None:
            (_, expected), block, work = reads[mismatch.run]
            block = renumbered(block, layer.first_block)
            offset = next(i for i, byte in enumerate(mismatch.found) if byte != expected[i])
            offset -= offset % WORD_BYTES
            wanted, found = (Fingerprint.read(data, offset) for data in (expected, mismatch.found))
            what = "the state after token" if layer.is_state else "token"
            content = self.describe(mismatch.found, offset, wanted.epoch)
            description = (
                f"{work.request} read block {block}, layer {layer.number}, {what} "
                f"{wanted.position}, which holds {content}"
            )
            owner, text = self._owner(found), self.texts[work.request]
            if not (owner or self._is_lossy) and lossy.is_near_miss(
                mismatch.found, expected, self._dtype
            ):
                description += _NEAR_MISS
            is_foreign = bool(
                owner and found[1:] == wanted[1:] and owner.is_twin_of(text, wanted.position + 1)
            )
            wrong = WrongKV(
                description, mismatch.last_writer, is_foreign, block, mismatch.found, expected
            )
            if self.judges_by_tokens:
                self._spoilt.setdefault((work.request, work.end), wrong)
            else:
                self._trace.emit(wrong)

        self._device.compare(label, [read[0] for read in reads], report)

    def pages_in(self, span: Span) -> Iterator[tuple[int, int]]:
        """The address and block id of each page that `span` overlaps."""
        starts = self._page_starts
        for index in range(max(0, bisect_right(starts, span[0]) - 1), len(starts)):
            if starts[index] >= span[1]:
                return
            if span[0] < starts[index] + self._pages[starts[index]][2]:
                yield starts[index], self._pages[starts[index]][0]

    def page_bytes_at(self, address: int) -> int:
        return self._pages[address][2]

    def _owner(self, fingerprint: Fingerprint) -> Text | None:
        known = fingerprint.layer in self._numbered
        return self._owners.get((fingerprint.position, fingerprint.prefix_hash)) if known else None

    def identify(self, data: bytes, address: int | None = None) -> Page | None:
        """The page that `data` is, if it is a whole one."""
        last = Fingerprint.read(data, len(data) - WORD_BYTES)
        if not (text := self._owner(last)):
            return None
        layer = self._numbered[last.layer]
        if layer.page_ending_at(text, last.epoch, last.position) != data:
            return None
        size = layer.block_size
        end = last.position + 1 if layer.is_state else (last.position // size + 1) * size
        return Page(last, end, size, layer.window, self._pages[address][1] if address else 0)

    def describe(self, data: bytes, offset: int, epoch: int | None = None) -> str:
        fingerprint = Fingerprint.read(data, offset)
        if data.startswith(REJECTED, offset):
            return "a rejected draft"
        if not (text := self._owner(fingerprint)):
            return "zeros" if not any(fingerprint) else "bytes that no request wrote"
        stale = ", from before the reset" if epoch not in (None, fingerprint.epoch) else ""
        what = "state after token" if self._numbered[fingerprint.layer].is_state else "token"
        return f"{text.owner}'s {what} {fingerprint.position} of layer {fingerprint.layer}{stale}"

    def describe_page(self, data: bytes) -> str:
        last = self.describe(data, len(data) - WORD_BYTES)
        return f"begins with {self.describe(data, 0)} and ends with {last}"
