"""Where in device memory one layer of one rank keeps each token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvconform.model.fingerprints import WORD_BYTES, Text
from kvconform.protocols import Run
from kvconform.trace import NULL_BLOCK, BlockTables


def renumbered(block: int, first_block: int) -> int:
    return block if block == NULL_BLOCK else first_block + block


def renumbered_tables(tables: BlockTables, first_block: int) -> BlockTables:
    return (
        [[renumbered(b, first_block) for b in table] for table in tables] if first_block else tables
    )


@dataclass
class CacheLayer:
    """`tensor[block]` is a dense page, in token order either as a whole or head by head."""

    name: str
    tensor: torch.Tensor
    number: int
    """What its fingerprints say. Ranks that hold the same bytes have the same number."""
    group: int
    block_size: int
    """The tokens that one block stands for, on all ranks together."""
    window: int | None = None
    is_state: bool = False
    """Whether a page is one recurrent state, as in Mamba, instead of a slot for each token."""
    rank: int = 0
    shards: int = 1
    """Under context parallelism, so many ranks take a block's tokens in turn."""
    first_block: int = 0
    """Events number the blocks of several engines in one range. This one's begin here."""
    attention_chunk: int | None = None
    is_circular: bool = False
    calls_hooks: bool = True
    kernel_blocks: int = 1
    """So many rows of `tensor`, which lie end to end, make one page."""

    def __post_init__(self) -> None:
        element, rows = self.tensor.element_size(), len(self.tensor)
        base, stride = self.tensor.data_ptr(), self.tensor.stride(0) * element
        self._row_bytes = self.tensor.numel() // rows * element
        self.page_bytes = self._row_bytes * self.kernel_blocks
        self.pages = range(base, base + stride * rows, stride * self.kernel_blocks)
        is_by_head = self.tensor.dim() == 4 and self.tensor.stride(1) > self.tensor.stride(2)
        self._piece_bytes = self._row_bytes // (self.tensor.shape[1] if is_by_head else 1)
        self._pieces = tuple(range(0, self._row_bytes, self._piece_bytes))
        self._row_slots = self.block_size // self.shards // self.kernel_blocks
        self._slot_bytes = self._piece_bytes // self._row_slots
        self._shard = self.rank % self.shards

    def first_token_read(self, start: int) -> int:
        """By a pass that begins at token `start`."""
        if chunk := self.block_size if self.is_circular else self.attention_chunk:
            return start - start % chunk
        window = 2 if self.is_state else self.window
        return max(0, start - window + 1) if window else 0

    def _slots_before(self, position: int) -> int:
        return (position - self._shard + self.shards - 1) // self.shards

    def runs(
        self, text: Text, epoch: int, table: Sequence[int], start: int, end: int
    ) -> list[tuple[Run, int]]:
        """The bytes of tokens `start` to `end` with their addresses, and the block of each run."""
        size, slot = self._row_slots, self._slot_bytes
        slots = text.slots(self.number, epoch, slot, self._shard, self.shards)
        first, last = self._slots_before(start), self._slots_before(end)
        runs = []
        while first < last:
            row, offset = divmod(first, size)
            column, within = divmod(row, self.kernel_blocks)
            stop, block = first - offset + size, table[0 if self.is_circular else column]
            address = self.pages[block] + within * self._row_bytes + offset * slot
            data = slots[first * slot : min(stop, last) * slot]
            if not offset and stop <= last:  # a whole row is one run, however many heads it has
                runs.append(((address, data * len(self._pieces)), block))
            else:
                runs += [((address + piece, data), block) for piece in self._pieces]
            first = stop
        return runs

    def state(self, text: Text, epoch: int, tokens: int) -> bytes:
        """The page of a state that has seen so many tokens."""
        words = text.slots(self.number, epoch, WORD_BYTES)
        return words[(tokens - 1) * WORD_BYTES :][:WORD_BYTES] * (self.page_bytes // WORD_BYTES)

    def page_ending_at(self, text: Text, epoch: int, position: int) -> bytes:
        if self.is_state:
            return self.state(text, epoch, position + 1)
        slots = text.slots(self.number, epoch, self._slot_bytes, self._shard, self.shards)
        piece, first = self._piece_bytes, position // self.block_size * self.kernel_blocks
        rows = range(first, first + self.kernel_blocks)
        return b"".join(slots[row * piece : (row + 1) * piece] * len(self._pieces) for row in rows)
