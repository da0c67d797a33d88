"""Fingerprints that survive quantisation: each bit of the word becomes the sign of an element."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvconform.core.setups import LOSSY_NUMBERS
from kvconform.model.fingerprints import WORD_BYTES
from kvconform.protocols import DeviceSession, Mismatch, Run

# More than the error of two bits of mantissa, or of four bits under a scale for the whole page.
_TOLERANCE = 0.3


def _as_floats(data: bytes, dtype: str) -> Any:
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, dtype).astype("<f4")


def _as_bytes(values: Any, dtype: str) -> bytes:
    exact = values.view("<u4") >> 16 if dtype == "bfloat16" else values
    return bytes(exact.astype("<u2" if dtype == "bfloat16" else dtype).tobytes())


def is_near_miss(found: bytes, expected: bytes, dtype: str) -> bool:
    """Of ordinary fingerprints, after a store that rounds."""
    if bytes(8) in found:  # a slot that nothing has written
        return False
    with np.errstate(invalid="ignore"):
        wanted = _as_floats(expected, dtype)
        return bool(np.abs(_as_floats(found, dtype) - wanted).max() <= np.abs(wanted).max() / 8)


class SignCoded:
    """Stands between the model and its device, and shows the model ordinary fingerprints."""

    def __init__(self, device: DeviceSession, dtype: str) -> None:
        self._device, self._dtype = device, dtype
        self._unit_bytes = LOSSY_NUMBERS * getattr(torch, dtype).itemsize
        self.expose = device.expose

    @staticmethod
    def _values(bits: Any) -> Any:
        # Sizes differ, so that a scale which is lost or mixed up shows.
        sizes = 2.0 ** (bits.sum(axis=1, keepdims=True) % 3 - 1.0)
        return np.where(bits, -sizes, sizes).astype("<f4")

    def _encode(self, data: bytes) -> bytes:
        words = np.frombuffer(data, np.uint8).reshape(-1, self._unit_bytes)[:, :WORD_BYTES]
        return _as_bytes(self._values(np.unpackbits(words, axis=1)), self._dtype)

    def _decode(self, data: bytes) -> bytes:
        """What is no fingerprint stays as it is."""
        values = _as_floats(data, self._dtype).reshape(-1, LOSSY_NUMBERS)
        bits = np.signbit(values)
        with np.errstate(invalid="ignore"):
            is_word = (np.abs(values / self._values(bits) - 1) <= _TOLERANCE).all(axis=1)
        units = np.frombuffer(data, np.uint8).reshape(-1, self._unit_bytes)
        words = np.tile(np.packbits(bits, axis=1), self._unit_bytes // WORD_BYTES)
        return bytes(np.where(is_word[:, None], words, units).tobytes())

    def write(self, label: str, runs: Sequence[Run]) -> None:
        self._device.write(label, [(address, self._encode(data)) for address, data in runs])

    def compare(self, label: str, runs: Sequence[Run], report: Callable[[Mismatch], None]) -> None:
        # One by one, since a device reports only the first that differs, which may be near enough.
        for index, (address, expected) in enumerate(runs):

            def judge(mismatch: Mismatch, index: int = index, expected: bytes = expected) -> None:
                if (found := self._decode(mismatch.found)) != expected:
                    report(Mismatch(index, found, mismatch.last_writer))

            self._device.compare(label, [(address, self._encode(expected))], judge)

    def peek(self, address: int, size: int) -> bytes:
        return self._decode(self._device.peek(address, size))
