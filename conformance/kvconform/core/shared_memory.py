"""The files in /dev/shm, and who has them open."""

import contextlib
import os
import re
from pathlib import Path

FOLDER = Path("/dev/shm")


def names() -> set[str]:
    return {entry.name for entry in os.scandir(FOLDER)} if FOLDER.is_dir() else set()


def named_after(pid: int) -> set[str]:
    """Finds a process's files. Connectors name them after the engine's id, which holds the pid."""
    return {name for name in names() if f"kvconform-{pid}-" in name}


def files_in_use_by(pid: int | str = "self") -> set[str]:
    """The paths that a process has open or mapped."""
    paths, process = [], Path(f"/proc/{pid}")
    with contextlib.suppress(OSError):
        paths.append((process / "maps").read_text(errors="replace"))
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                paths.append(str(descriptor.readlink()))
    return set(re.findall(r"/.*", "\n".join(paths)))


def in_use_by(pid: int | str = "self") -> set[str]:
    return {path.name for path in map(Path, files_in_use_by(pid)) if path.parent == FOLDER}
