from collections import OrderedDict

from kvconform_reference.config import NULL_BLOCK
from kvconform_reference.request import BlockKey


class BlockPool:
    """Device blocks with reference counts. A free block stays cached until it is reused."""

    def __init__(self, num_blocks: int) -> None:
        self.references: dict[int, int] = {}
        self.free = OrderedDict.fromkeys(range(NULL_BLOCK + 1, num_blocks))  # in order of reuse
        self.cached: dict[BlockKey, int] = {}
        self.keys: dict[int, BlockKey] = {}

    def allocate(self) -> int:
        block = next(iter(self.free))
        if block in self.keys:
            del self.cached[self.keys.pop(block)]
        return self.share(block)

    def share(self, block: int) -> int:
        self.free.pop(block, None)
        self.references[block] = self.references.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        if block != NULL_BLOCK:
            self.references[block] -= 1
            if not self.references[block]:
                del self.references[block]
                self.free[block] = None
                self.free.move_to_end(block, last=block in self.keys)  # spare what could be hit

    def cache(self, block: int, key: BlockKey) -> None:
        if block not in self.keys and key not in self.cached:
            self.cached[key], self.keys[block] = block, key

    def reset(self) -> bool:
        if self.references:
            return False
        self.cached.clear()
        self.keys.clear()
        return True
