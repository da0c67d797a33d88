import sys
from collections.abc import Iterator
from dataclasses import dataclass

NULL_BLOCK = 0


@dataclass(frozen=True)
class Group:
    """Layers that share a block table: full or local attention, or Mamba states."""

    block_size: int
    window: int | None = None
    is_state: bool = False
    attention_chunk: int | None = None
    is_cached: bool = True

    def first_live_block(self, num_computed: int) -> int:
        """The first block that attention still reads once `num_computed` tokens are done."""
        if not self.is_cached:  # its one block is of no use to another request
            return sys.maxsize
        if self.attention_chunk:
            return (num_computed - num_computed % self.attention_chunk) // self.block_size
        window = 2 if self.is_state else self.window  # a state sums up all that came before
        return max(0, num_computed - window + 1) // self.block_size if window else 0


@dataclass(frozen=True, kw_only=True)
class Config:
    groups: tuple[Group, ...]
    device_blocks: int
    host_blocks: int
    token_budget: int
    max_running: int
    longest_chunk: int = sys.maxsize
    blocks_per_chunk: int = 1
    async_scheduling: bool = False
    priority: bool = False
    recompute_failed_loads: bool = True
    offload_decode: bool = False
    sync_load: bool = False

    @property
    def largest_block(self) -> int:
        return max(group.block_size for group in self.groups)

    @property
    def alignment(self) -> int:
        """A hit ends where a chunk of every group does."""
        return self.largest_block * self.blocks_per_chunk

    def states_at(self, boundary: int) -> Iterator[tuple[int, int]]:
        for number, group in enumerate(self.groups):
            if group.is_state and boundary and boundary % group.block_size == 0:
                yield number, boundary // group.block_size - 1

    def blocks_to_resume(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The (group, block index) pairs that take a request from token `start` to `end`."""
        for number, group in enumerate(self.groups):
            first = max(start // group.block_size, group.first_live_block(end))
            for index in range(first, end // group.block_size):
                yield number, index
