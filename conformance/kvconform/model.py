"""The fake model: writes fingerprints into the KV cache and checks all that attention reads."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvconform.fingerprints import VOCAB_SIZE, WORD_BYTES, Fingerprint, Page, Text
from kvconform.protocols import DeviceSession, Mismatch, Run
from kvconform.trace import BlockTables, Forwarded, Span, Trace, WrongKV


@dataclass
class CacheLayer:
    """One attention layer's cache. `tensor[block]` is a dense page, in token order either as
    a whole or head by head."""

    name: str
    tensor: torch.Tensor
    group: int
    block_size: int
    window: int | None = None

    def __post_init__(self) -> None:
        element = self.tensor.element_size()
        base, stride = self.tensor.data_ptr(), self.tensor.stride(0) * element
        self.page_bytes = self.tensor.numel() // len(self.tensor) * element
        is_by_head = self.tensor.dim() == 4 and self.tensor.stride(1) > self.tensor.stride(2)
        pieces = self.tensor.shape[1] if is_by_head else 1
        self.slot_bytes = self.page_bytes // pieces // self.block_size
        self.pages = range(base, base + stride * len(self.tensor), stride)


class Work(NamedTuple):
    """Compute a request's tokens `start` to `end`."""

    request: str
    start: int
    end: int
    block_tables: BlockTables


LayerHook = Callable[[CacheLayer], object]


def page_bytes(largest_block: int) -> int:
    """The smallest page that gives each slot a word. vLLM needs all groups' pages equal."""
    return largest_block * WORD_BYTES


class Model:
    def __init__(self, device: DeviceSession, trace: Trace) -> None:
        self.texts: dict[str, Text] = {}
        self.layers: Sequence[CacheLayer] = ()
        self.epoch = 0
        """Goes up when the weights change, which makes all older KV wrong."""
        self.judges_by_tokens = False
        """Once a synchronous load may have failed, a pass may rightly read garbage. It then
        samples a wrong token, which the engine must not hand out."""
        self._spoilt: dict[tuple[str, int], WrongKV] = {}
        self._wrongly_sampled: dict[str, WrongKV] = {}
        self._device = device
        self._trace = trace
        self._page_starts: list[int] = []
        self._blocks: dict[int, int] = {}

    def bind(self, layers: Sequence[CacheLayer]) -> None:
        self.layers = layers
        for layer in layers:
            self._device.expose(layer.tensor)
        self._blocks = {page: block for layer in layers for block, page in enumerate(layer.pages)}
        self._page_starts = sorted(self._blocks)

    def next_token(self, request: str, position: int) -> int:
        """Call it after the pass that ends at `position` has run."""
        token = self.texts[request].tokens[position]
        if cause := self._spoilt.pop((request, position), None):
            self._wrongly_sampled[request] = cause
        return token % (VOCAB_SIZE - 1) + 1 if cause else token

    def explain_wrong_token(self, request: str) -> WrongKV:
        if cause := self._wrongly_sampled.get(request):
            return WrongKV(f"{cause.description}, and was given the result", cause.last_writer)
        return WrongKV(f"{request} was given tokens that the model did not sample", None)

    def forward(
        self,
        batch: Sequence[Work],
        before_attention: LayerHook | None = None,
        after_attention: LayerHook | None = None,
    ) -> None:
        """Launch one pass on the current stream. As in vLLM, a layer writes before it waits."""
        for number, layer in enumerate(self.layers):
            runs = [run for w in batch for run, _ in self._runs(number, w, w.start)]
            self._device.write(f"the KV write of layer {number}", runs)
            if before_attention:
                before_attention(layer)
            self._attend(number, batch)
            if after_attention:
                after_attention(layer)
        for work in batch:
            self._trace.emit(Forwarded(*work))

    def verify(self, work: Work) -> None:
        """Read the KV before `work.end` as attention would, and write nothing."""
        for number in range(len(self.layers)):
            self._attend(number, [work])

    def _runs(self, number: int, work: Work, first: int) -> Iterator[tuple[Run, int]]:
        """Where positions `first` to `work.end` live in one layer, block by block."""
        layer = self.layers[number]
        size, slot, table = layer.block_size, layer.slot_bytes, work.block_tables[layer.group]
        slots = self.texts[work.request].slots(number, self.epoch, slot)
        while first < work.end:
            end = min(work.end, first - first % size + size)
            address = layer.pages[table[first // size]] + first % size * slot
            for piece in range(0, layer.page_bytes, size * slot):
                yield (address + piece, slots[first * slot : end * slot]), table[first // size]
            first = end

    def _attend(self, number: int, batch: Sequence[Work]) -> None:
        window = self.layers[number].window
        reads: list[tuple[Run, int, Work]] = []
        for work in batch:
            first = max(0, work.start - window + 1) if window else 0
            reads += [(run, block, work) for run, block in self._runs(number, work, first)]

        def report(mismatch: Mismatch) -> None:
            (_, expected), block, work = reads[mismatch.run]
            offset = next(i for i, byte in enumerate(mismatch.found) if byte != expected[i])
            offset -= offset % WORD_BYTES
            wanted = Fingerprint.read(expected, offset)
            description = (
                f"{work.request} read block {block}, layer {number}, token {wanted.position}, "
                f"which holds {self.describe(mismatch.found, offset, wanted.epoch)}"
            )
            wrong = WrongKV(description, mismatch.last_writer)
            if self.judges_by_tokens:
                self._spoilt.setdefault((work.request, work.end), wrong)
            else:
                self._trace.emit(wrong)

        self._device.compare(f"the attention of layer {number}", [r[0] for r in reads], report)

    def pages_in(self, span: Span) -> Iterator[tuple[int, int]]:
        """The address and block id of each page that `span` overlaps."""
        starts = self._page_starts
        for index in range(max(0, bisect_right(starts, span[0]) - 1), len(starts)):
            if starts[index] >= span[1]:
                return
            if span[0] < starts[index] + self.layers[0].page_bytes:
                yield starts[index], self._blocks[starts[index]]

    def _owner(self, fingerprint: Fingerprint) -> Text | None:
        known = fingerprint.layer < len(self.layers)
        return next((t for t in self.texts.values() if known and fingerprint.belongs_to(t)), None)

    def identify(self, data: bytes) -> Page | None:
        """The page that `data` is, if it is a whole one."""
        last = Fingerprint.read(data, len(data) - WORD_BYTES)
        if not (text := self._owner(last)):
            return None
        layer = self.layers[last.layer]
        end = (last.position + 1) * layer.slot_bytes
        slots = text.slots(last.layer, last.epoch, layer.slot_bytes)
        piece = layer.block_size * layer.slot_bytes
        if end % piece or slots[end - piece : end] * (len(data) // piece) != data:
            return None
        return Page(last, layer.block_size, layer.window)

    def describe(self, data: bytes, offset: int, epoch: int | None = None) -> str:
        fingerprint = Fingerprint.read(data, offset)
        if not (text := self._owner(fingerprint)):
            return "zeros" if not any(fingerprint) else "bytes that no request wrote"
        stale = ", from before the reset" if epoch not in (None, fingerprint.epoch) else ""
        return f"{text.owner}'s token {fingerprint.position} of layer {fingerprint.layer}{stale}"

    def describe_page(self, data: bytes) -> str:
        last = self.describe(data, len(data) - WORD_BYTES)
        return f"begins with {self.describe(data, 0)} and ends with {last}"
