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


def in_use_by(pid: int | str = "self") -> set[str]:
    paths, process = [], Path(f"/proc/{pid}")
    with contextlib.suppress(OSError):
        paths.append((process / "maps").read_text(errors="replace"))
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                paths.append(str(descriptor.readlink()))
    return set(re.findall(rf"{FOLDER}/([^/\n]+)$", "\n".join(paths), re.MULTILINE))
