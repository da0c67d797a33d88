"""A machine that runs as a test of its own, under pytest or unittest."""

import atexit
import contextlib
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hypothesis.errors import Unsatisfiable

from kvconform.cases.actions import SUITES
from kvconform.config.settings import Settings, from_file, from_flags
from kvconform.core.flags import given_to_pytest
from kvconform.process.supervisor import Supervisor
from kvconform.report.text import summarise
from kvconform.results.messages import Command, Search
from kvconform.results.report import by_cause
from kvconform.stateful import errors
from kvconform.stateful.remote import Run
from kvconform.verdict import baseline
from kvconform.verdict.collector import Collector
from kvconform.verdict.controls import Controls
from kvconform.verdict.gaps import gaps

_OF_THE_CHILD = ("vllm", "against", "device_name", "home", "env", "service")


class Runs:
    """The machines of one process take turns with a child, so that vLLM is imported once."""

    def __init__(self) -> None:
        self._supervisor = Supervisor()
        self._latest: tuple[object, Run] | None = None
        atexit.register(self._supervisor.close)

    def of(self, suite: str, attributes: Mapping[str, Any]) -> Run:
        """The latest run goes on for as long as machines ask for the same."""
        wanted = suite, dict(attributes), Path.cwd()
        if self._latest and self._latest[1].example:
            self._latest[1].example.send(Command())  # of a pasted program that had no `teardown`
        if self._latest is None or self._latest[0] != wanted:
            self._latest = wanted, self._open(suite, _settings(attributes))
        return self._latest[1]

    def _open(self, suite: str, settings: Settings) -> Run:
        before = self._latest[1].collector.settings if self._latest else settings
        if any(getattr(before, key) != getattr(settings, key) for key in _OF_THE_CHILD):
            self._supervisor.close()  # each child holds a gigabyte
        collector = Collector(settings, self._supervisor, known_failures=baseline.read(settings))
        collector.require([suite])
        collector.begin(suite)
        Controls(collector).check()
        if collector.why_not_run(suite) or collector.report.inconclusive:
            raise errors.inconclusive(collector.report)
        job = Search(
            campaign=secrets.token_hex(4),
            suite=suite,
            method="machine",
            seed=settings.seed,
            known=[],
            strict=settings.strict,
            is_a_test=True,
        )
        return Run(collector, job)

    @contextlib.contextmanager
    def as_a_test(self, suite: str, attributes: Mapping[str, Any]) -> Iterator[None]:
        """Some things only a whole run shows, such as that the connector never loaded anything."""
        self._forget()
        run = self.of(suite, attributes)
        try:
            yield
        except Unsatisfiable:
            if not (run.tally.suppressed or run.tally.refusals):
                raise
        finally:
            self._forget()
        _conclude(run)

    def _forget(self) -> None:
        self._latest = self._latest and (None, self._latest[1])


def _settings(attributes: Mapping[str, Any]) -> Settings:
    flags = from_flags(given_to_pytest, prefix="--kvconform-")
    return from_file(Path.cwd()).overridden_by(flags).overridden_by(from_flags(attributes, ""))


def _conclude(run: Run) -> None:
    report = run.collector.report
    if SUITES[run.job.suite].drives == "engine":
        run.collector.replay_what_probing_saw()
    report.add_gaps(
        gaps({run.job.suite: run.tally}, run.collector.on_engines, run.collector.subject)
    )
    report.require_some_work()
    for finding in by_cause(report.findings):
        if finding.fails:  # in an example that Hypothesis had given up on
            raise errors.failure(finding)
    if report.worse_than_base:
        raise AssertionError("\n".join(["worse than the base:", *report.worse_than_base]))
    if report.inconclusive:
        raise errors.inconclusive(report)
    print(summarise(report, verbose=True))


RUNS = Runs()
