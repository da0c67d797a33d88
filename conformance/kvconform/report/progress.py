"""Shows how a run is going: one line that is redrawn on a terminal, plain lines elsewhere."""

import os
import shutil
import sys
import time
from collections.abc import Sequence

from kvconform.report.scope import count
from kvconform.report.text import describe_finding, printable
from kvconform.results.report import Finding, Report, by_cause

_SECONDS_BETWEEN_PLAIN_LINES = 15
_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self) -> None:
        self._stream = sys.stdout
        self._redraws = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._line_is_drawn = False
        self._shown: list[Finding] = []
        self._printed_at = time.monotonic()

    def say(self, text: str) -> None:
        print(_ERASE_LINE * self._line_is_drawn + printable(text), file=self._stream, flush=True)
        self._line_is_drawn = False

    def introduce(self, title: str, seed: int, loaded: Sequence[str]) -> None:
        self.say("\n".join([f"{title}; seed {seed}", *(f"loaded: {name}" for name in loaded)]))

    def show_finding(self, finding: Finding) -> None:
        """One block for each cause. The report lists the further cases."""
        if not any(f.seems_to_cause(finding) or finding.seems_to_cause(f) for f in self._shown):
            self.say(f"\n{describe_finding(finding)}")
        self._shown.append(finding)

    def show_progress(self, report: Report, left: str) -> None:
        parts = [
            count(len(report.cases), "case") * bool(report.cases),
            count(report.stats.examples, "example"),
            count(report.stats.loads, "load"),
            count(len(by_cause(report.findings)), "finding"),
            left,
        ]
        line = ", ".join(filter(None, parts))
        if self._redraws:
            width = shutil.get_terminal_size().columns - 1
            print(_ERASE_LINE + line[:width], end="", file=self._stream, flush=True)
            self._line_is_drawn = True
        elif time.monotonic() - self._printed_at > _SECONDS_BETWEEN_PLAIN_LINES:
            self._printed_at = time.monotonic()
            self.say(f"progress: {line}")
