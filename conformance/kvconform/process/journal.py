"""The child writes down each action before it runs, so that a death or a hang becomes a case."""

import json
import os
from pathlib import Path
from time import monotonic as real_clock
from typing import Any

from kvconform.cases.actions import Action
from kvconform.cases.format import Case
from kvconform.process.orphans import Orphans

_SIGN_OF_LIFE_SECONDS = 0.05


class JournalWriter:
    def __init__(self, path: Path, orphans: Orphans) -> None:
        self._orphans = orphans
        self._next_sign_at = 0.0
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)

    def _write(self, data: Any) -> None:
        os.write(self._file, json.dumps(data).encode() + b"\n")

    def forget(self) -> None:
        os.ftruncate(self._file, 0)

    def begin(self, case: Case) -> None:
        self.forget()
        self._write(case.model_copy(update={"actions": ()}).to_data())

    def action(self, action: Action) -> None:
        self._orphans.note_own_files()
        self._write({action.name: action.arguments()})

    def alive(self) -> None:
        if (now := real_clock()) > self._next_sign_at:
            self._next_sign_at = now + _SIGN_OF_LIFE_SECONDS
            os.write(self._file, b"\n")


def last_case(path: Path) -> dict[str, Any] | None:
    entries = [json.loads(line) for line in path.read_text().splitlines() if line]
    return entries[0] | {"actions": entries[1:]} if entries else None
