"""What a machine raises."""

import functools
import re

from kvconform.report.text import describe_finding, printable
from kvconform.results.report import Finding, Report


class CheckFailed(AssertionError):
    """The subject broke a rule. `finding` is as in `report.json`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(describe_finding(finding))
        self.finding = finding


class Inconclusive(Exception):
    """The checks could not be made, so there is no verdict on the subject."""


class SubjectLost(BaseException):
    """The subject's process died or hung. Not an `Exception`, so that Hypothesis does not shrink
    it: each try would cost another import of vLLM, or another wait for the watchdog."""


@functools.cache
def _failure_of(rule: str) -> type[CheckFailed]:
    """Hypothesis tells failures apart by type, and would otherwise shrink one bug into another."""
    name = re.sub(r"[\W_]", "", rule.title())
    return type(name, (CheckFailed,), {"__module__": "kvconform.stateful"})


def failure(finding: Finding) -> CheckFailed:
    return _failure_of(finding.rule)(finding)


def inconclusive(report: Report) -> Inconclusive:
    logged = (f"logged: {error}" for error in report.logged_errors)
    return Inconclusive(printable("\n".join([*report.inconclusive, *logged])))
