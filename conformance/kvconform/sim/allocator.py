"""torch's caching allocators, which hand memory out again while the device may still use it.

A tensor's memory goes back to the pool of the stream that allocated it as soon as the host drops
the tensor. That is safe for work on the same stream, and for no other without `record_stream`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvconform.core.source import Site

_BASE: Any = torch._C.StorageBase


class Pool(NamedTuple):
    rank: int
    stream: int | None
    """None for pinned memory."""


@dataclass(eq=False)
class Allocation:
    storage: torch.UntypedStorage
    pool: Pool
    site: Site
    block: torch.UntypedStorage | None = None
    """The larger one that `storage` is the start of, if any."""
    reused_from: Site | None = None

    def __post_init__(self) -> None:
        self.alias: torch.UntypedStorage = _BASE.__getitem__(self.storage, slice(None))
        """The same bytes, for pending operations to hold without keeping `storage` in use."""

    @property
    def room(self) -> torch.UntypedStorage:
        return self.alias if self.block is None else self.block

    @property
    def references(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)


_UNUSED = Allocation(torch.UntypedStorage(1), Pool(0, 0), Site("", "", 0)).references


class CachingAllocator:
    """Has only what the subject allocates."""

    def __init__(self) -> None:
        self._allocations: dict[int, Allocation] = {}
        self._reusable: defaultdict[Pool, dict[Allocation, None]] = defaultdict(dict)

    def add(self, storage: torch.UntypedStorage, pool: Pool, site: Site) -> Allocation:
        self._allocations[storage._cdata] = allocation = Allocation(storage, pool, site)
        self._reusable[pool][allocation] = None
        return allocation

    def of(self, storage: torch.UntypedStorage) -> Allocation | None:
        return self._allocations.get(storage._cdata)

    def protect(self, storage: torch.UntypedStorage, stream: int) -> None:
        """torch then reuses it only once that stream is done with it, which is as good as never."""
        if (allocation := self.of(storage)) and allocation.pool.stream != stream:
            self._reusable[allocation.pool].pop(allocation, None)

    def forget(self, storage: torch.UntypedStorage) -> None:
        if allocation := self._allocations.pop(storage._cdata, None):
            self._reusable[allocation.pool].pop(allocation, None)

    def _free(self, pool: Pool) -> Iterator[Allocation]:
        return (each for each in reversed([*self._reusable[pool]]) if each.references == _UNUSED)

    def reuse(self, pool: Pool, size: int, site: Site) -> Allocation | None:
        """The smallest free block that is large enough, since torch rounds sizes and splits."""
        fitting = (each for each in self._free(pool) if 0 < size <= each.room.nbytes())
        if not (old := min(fitting, key=lambda each: each.room.nbytes(), default=None)):
            return None
        new = old
        if old.storage.nbytes() != size:
            self.forget(old.storage)
            new = self.add(_BASE.__getitem__(old.room, slice(size)), pool, site)
            new.block = old.room
        new.reused_from, new.site = old.site, site
        return new

    def take_free(self, pool: Pool) -> list[Allocation]:
        taken = list(self._free(pool)) if self._reusable.get(pool) else []
        for allocation in taken:
            allocation.reused_from = allocation.site
            del self._reusable[pool][allocation]
        return taken

    def release_free(self) -> bool:
        """Say whether there was any."""
        return sum(len(self.take_free(pool)) for pool in list(self._reusable)) > 0

    def explain(self, address: int) -> str:
        for allocation in self._allocations.values():
            storage = allocation.alias
            if allocation.reused_from and 0 <= address - storage.data_ptr() < storage.nbytes():
                cure = "" if allocation.pool.stream is None else ", or call record_stream"
                return (
                    f"the tensor that was allocated at {allocation.reused_from} had been dropped, "
                    f"and torch handed its memory out again; keep it until its work is done{cure}"
                )
        return ""
