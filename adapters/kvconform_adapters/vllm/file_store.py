"""The folder of an example, and faults for a connector that keeps each object in a file there."""

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from kvconform.core import shared_memory
from kvconform.protocols import Bench, StoreFaults
from kvconform.sim import files


def _objects_in(folder: Path, least_bytes: int) -> list[Path]:
    """An index or a database is alone in its size, and a file of many slots stays open. Nobody can
    ask a connector to notice damage within those."""
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    peers, in_use = Counter(sizes.values()), shared_memory.files_in_use_by()
    return [
        path
        for path, size in sizes.items()
        if peers[size] > 1 and size >= least_bytes and str(path.resolve()) not in in_use
    ]


def _spoil(find: Callable[[], list[Path]], spoil: Callable[[Path], None], every: int) -> int:
    victims = sorted(find(), key=lambda path: (path.name, path))[::every]
    for path in victims:
        spoil(path)
    return len(victims)


def folder_of(bench: Bench, page_bytes: int, pattern: str | None) -> str:
    """`pattern` matches the objects' files, for a connector that is known to expect their loss."""
    if "folder" not in bench.kept:
        fresh = tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True)
        bench.kept["folder"] = name = bench.cleanup.enter_context(fresh)
        if bench.detects_races:
            bench.cleanup.enter_context(files.watching(name))

        def find() -> list[Path]:
            return [*Path(name).rglob(pattern)] if pattern else _objects_in(Path(name), page_bytes)

        def cut_short(path: Path) -> None:
            os.truncate(path, 0 if pattern else path.stat().st_size // 2)

        evict, damage = (functools.partial(_spoil, find, f) for f in (Path.unlink, cut_short))
        bench.stores.append(StoreFaults(evict, damage, is_expected=bool(pattern)))
    return str(bench.kept["folder"])
