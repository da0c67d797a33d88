"""Faults for a tier that keeps each chunk in a file."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from kvconform.protocols import StoreFaults


def _spoil(folder: Path, spoil: Callable[[Path], None], every: int) -> int:
    files = sorted(folder.rglob("*.bin"), key=lambda path: path.name)[::every]
    for path in files:
        spoil(path)
    return len(files)


def faults(folder: Path) -> StoreFaults:
    return StoreFaults(
        evict=functools.partial(_spoil, folder, Path.unlink),
        damage=functools.partial(_spoil, folder, lambda path: os.truncate(path, 0)),
    )
