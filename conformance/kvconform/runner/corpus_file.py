"""The fuzzer's corpus on disk, so that a later search goes on where this one stopped.

One JSON object a line, and only ever appended to, so that workers can share a file.
"""

import hashlib
import json
import os
import re
from pathlib import Path

from pydantic import ValidationError

from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.validation import validate_json
from kvconform.results.messages import CorpusEntry

MAX_CASES = 5000


def _was_cut_off(line: bytes) -> bool:
    """Whether the line was cut off by a kill or a full disk, or is still being written."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(b"{") or not line.strip()
    return False


def _read(path: Path, suite: str) -> list[CorpusEntry]:
    lines = list(enumerate(path.read_bytes().splitlines(), 1))[-MAX_CASES:]
    kept = [
        validate_json(CorpusEntry, line, f"{path}:{number}")
        for number, line in lines
        if not _was_cut_off(line)
    ]
    try:
        return [entry for entry in kept if Case.model_validate(entry.case).suite == suite]
    except ValidationError:
        raise UsageError(f"{path}: it holds something that is not a case; delete it") from None


class CorpusFile:
    def __init__(self, settings: Settings) -> None:
        # A seed or a number of examples promises the same search every time.
        is_repeatable = "seed" in settings.model_fields_set or settings.examples is not None
        self._folder = settings.corpus or (None if is_repeatable else settings.out / "corpus")
        model = settings.model
        shape = repr((settings.kv_transfer_config, model.setup_keys()))
        shape += model.config.name if model.config else ""
        name = re.sub(r"\W+", "-", settings.subject_name)[:100]
        self._stem = f"{name}-{hashlib.sha256(shape.encode()).hexdigest()[:6]}"
        # The first release hashed its own reading of a model's config, which cannot be had now.
        self._stems_to_read = f"{name}-??????" if model.config else self._stem

    def _path(self, suite: str) -> Path | None:
        return self._folder and self._folder / f"{self._stem}-{suite}.jsonl"

    def read(self, suite: str) -> list[CorpusEntry]:
        paths = self._folder.glob(f"{self._stems_to_read}-{suite}.jsonl") if self._folder else ()
        return [entry for path in sorted(paths) if path.is_file() for entry in _read(path, suite)]

    def add(self, suite: str, kept: CorpusEntry) -> None:
        if path := self._path(suite):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a+b", buffering=0) as file:
                    last = os.pread(file.fileno(), 1, max(0, file.tell() - 1))
                    start = b"" if last in (b"", b"\n") else b"\n"
                    file.write(start + kept.model_dump_json().encode() + b"\n")
            except OSError as error:
                raise UsageError(f"--corpus: cannot write {path}: {error.strerror}") from None
