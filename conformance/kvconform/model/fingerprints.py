"""The fake model's KV: every slot holds a word that says whose it is.

Of its four 16-bit lanes, two have a hash of the tokens up to this one, one has the weights epoch
and the layer, and one has the position. Bit 14 of each lane is zero, so that the word holds only
finite numbers below 2 in float16, bfloat16 and float32 alike, as real KV does.
"""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvconform.core.setups import FINGERPRINT_BYTES

WORD_BYTES = FINGERPRINT_BYTES
VOCAB_SIZE = 32000


_LANE_BITS = 15
_HASH_MASK = (1 << 2 * _LANE_BITS) - 1
EPOCHS = 128
_SIGNS, _BELOW_BIT_14 = 0x8000_8000_8000_8000, 0x3FFF_3FFF_3FFF_3FFF

REJECTED = b"\x9d" * WORD_BYTES
"""What a slot holds after a draft token that turned out wrong."""


class Tenant(NamedTuple):
    """All that the KV of a prompt depends on besides its tokens."""

    salt: str | None = None
    adapter: str | None = None
    image: str | None = None


_NO_TENANT = Tenant()


def _packed(prefix_hash: Any, epoch: int, layer: int, position: Any) -> Any:
    lanes = position, epoch % EPOCHS << 8 | layer, prefix_hash, prefix_hash >> _LANE_BITS
    word = np.uint64(0)
    for index, lane in enumerate(lanes):
        word = word | np.uint64(lane & 0x7FFF) << np.uint64(16 * index)
    return word & np.uint64(_BELOW_BIT_14) | word << np.uint64(1) & np.uint64(_SIGNS)


@functools.cache
def _place(epoch: int, layer: int) -> Any:
    return _packed(0, epoch, layer, 0)


class Text:
    """A request's prompt followed by all that the model would generate after it."""

    def __init__(
        self,
        owner: str,
        tokens: list[int],
        tenant: Tenant = _NO_TENANT,
        plain: "Text | None" = None,
        nonce: int = 0,
    ) -> None:
        self.owner = owner
        self.tokens = tokens
        self.tenant = Tenant(*tenant)
        self.plain = plain
        """The same tokens without the prompt salt, so that drafts are accepted alike on replay."""
        self._running: list[int] = []
        # Saved cases rely on which drafts are accepted, and so on this very start.
        running = zlib.crc32(repr(self.tenant[: 3 if self.tenant.image else 2]).encode())
        for token in tokens:
            running = hash((running, token)) & 0x7FFF_FFFF
            self._running.append(running)
        self.hashes = [(running ^ nonce) & _HASH_MASK for running in self._running]
        self._slots: dict[tuple[int, ...], bytes] = {}

    def draft_seed(self, position: int) -> int:
        """Decides how many drafts are accepted there, alike in each run of a case."""
        return (self.plain or self)._running[position] >> 8

    def is_twin_of(self, other: "Text", length: int) -> bool:
        return self.tenant != other.tenant and self.tokens[:length] == other.tokens[:length]

    def slots(
        self, layer: int, epoch: int, slot_bytes: int, first: int = 0, step: int = 1
    ) -> bytes:
        """The KV of every `step`-th position, end to end."""
        key = (layer, epoch, slot_bytes, first, step)
        if (slots := self._slots.get(key)) is None:
            words = self._words[first::step] | _place(epoch, layer)
            slots = self._slots[key] = words.repeat(slot_bytes // WORD_BYTES).tobytes()
        return slots

    @functools.cached_property
    def _words(self) -> Any:
        return _packed(np.array(self.hashes), 0, 0, np.arange(len(self.hashes)))


@functools.lru_cache(maxsize=256)
def own_tokens(name: str, length: int) -> list[int]:
    """Tokens that depend on a request's name alone, so that deleting others changes nothing."""
    seed = zlib.crc32(name.encode())
    return [1 + hash((seed, position)) % (VOCAB_SIZE - 1) for position in range(length)]


class Fingerprint(NamedTuple):
    prefix_hash: int
    epoch: int
    layer: int
    position: int

    @classmethod
    def read(cls, data: bytes, offset: int = 0) -> "Fingerprint":
        word = int.from_bytes(data[offset : offset + WORD_BYTES], "little")
        word = word & _BELOW_BIT_14 | (word & _SIGNS) >> 1
        prefix_hash = word >> 48 << _LANE_BITS | word >> 32 & 0x7FFF
        return cls(prefix_hash, word >> 24 & 0x7F, word >> 16 & 0xFF, word & 0x7FFF)

    def belongs_to(self, text: Text) -> bool:
        return self.position < len(text.hashes) and text.hashes[self.position] == self.prefix_hash


@dataclass(frozen=True)
class Page:
    """One layer's KV for one whole block. Equal pages hold equal bytes."""

    last: Fingerprint
    end: int
    block_size: int
    window: int | None
    rank: int
