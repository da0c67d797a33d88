"""The fake model's KV: every slot holds a word that says whose it is.

bits 62-32  hash of the tokens up to this one     bits 23-16  layer
bits 31-24  weights epoch                         bits 15-0   position
"""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

WORD_BYTES = 8
VOCAB_SIZE = 32000


REJECTED = b"\xdd" * WORD_BYTES
"""What a slot holds after a draft token that turned out wrong."""

Tenant = tuple[str | None, str | None]
"""A cache salt and a LoRA adapter."""


class Text:
    """A request's prompt followed by all that the model would generate after it."""

    def __init__(
        self,
        owner: str,
        tokens: list[int],
        tenant: Tenant = (None, None),
        plain: "Text | None" = None,
        nonce: int = 0,
    ) -> None:
        self.owner = owner
        self.tokens = tokens
        self.tenant = tenant
        self.plain = plain
        """The same tokens without the prompt salt, so that drafts are accepted alike on replay."""
        self.nonce = nonce
        self.hashes: list[int] = []
        running = zlib.crc32(repr(tenant).encode())
        for token in tokens:
            running = hash((running, token)) & 0x7FFF_FFFF
            self.hashes.append(running ^ nonce)
        self._slots: dict[tuple[int, ...], bytes] = {}

    def draft_seed(self, position: int) -> int:
        """Decides how many drafts are accepted there, alike in each run of a case."""
        text = self.plain or self
        return (text.hashes[position] ^ text.nonce) >> 8

    def is_twin_of(self, other: "Text", length: int) -> bool:
        return self.tenant != other.tenant and self.tokens[:length] == other.tokens[:length]

    def slots(
        self, layer: int, epoch: int, slot_bytes: int, first: int = 0, step: int = 1
    ) -> bytes:
        """The KV of every `step`-th position, end to end."""
        key = (layer, epoch, slot_bytes, first, step)
        if (slots := self._slots.get(key)) is None:
            words = self._words[first::step] | ((epoch & 0xFF) << 24 | layer << 16)
            slots = self._slots[key] = words.repeat(slot_bytes // WORD_BYTES).tobytes()
        return slots

    @functools.cached_property
    def _words(self) -> Any:
        return np.array(self.hashes, dtype="<i8") << 32 | np.arange(len(self.hashes))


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
        return cls(word >> 32, word >> 24 & 0xFF, word >> 16 & 0xFF, word & 0xFFFF)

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
