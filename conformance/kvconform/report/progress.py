"""Shows how a run is going: one line that is redrawn on a terminal, plain lines elsewhere."""

import os
import shutil
import sys
import time
from collections.abc import Sequence

from kvconform.report.facts import gist
from kvconform.report.scope import count
from kvconform.report.text import one_line, printable
from kvconform.results.report import Finding, Report, by_cause

# In a log, each line of progress comes after twice the pause of the last, up to a limit.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15, 300
_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, verbose: bool = False) -> None:
        self.verbose = verbose
        self._stream = sys.stdout
        self._redraws = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._line_is_drawn = False
        self._shown: list[Finding] = []
        self._printed_at, self._pause = time.monotonic(), _FIRST_PAUSE_SECONDS

    def say(self, text: str) -> None:
        print(_ERASE_LINE * self._line_is_drawn + printable(text), file=self._stream, flush=True)
        self._line_is_drawn = False

    def introduce(self, title: str, seed: int, loaded: Sequence[str]) -> None:
        self.say("\n".join([f"{title}; seed {seed}", *(f"loaded: {name}" for name in loaded)]))

    def show_finding(self, finding: Finding) -> None:
        """Announces a new failure in one line, once for each cause. The summary has the rest."""
        if not finding.fails or finding.is_known:
            return
        if not any(f.seems_to_cause(finding) or finding.seems_to_cause(f) for f in self._shown):
            self.say(one_line(f"found {finding.rule} ({finding.consequence}): {gist(finding)}"))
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
        elif time.monotonic() - self._printed_at > self._pause:
            self._printed_at = time.monotonic()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self.say(f"progress: {line}")
