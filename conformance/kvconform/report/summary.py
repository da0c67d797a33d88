"""The answer of a run: which findings are shown, in which order and under which headings.

The terminal, `report.html`, `summary.md` and `junit.xml` all render this one summary.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from kvconform.cases import files
from kvconform.report import scope
from kvconform.report.scope import Topic, count
from kvconform.results import coverage
from kvconform.results.report import Cause, Finding, Report, by_cause
from kvconform.rules import RULES

Kind = Literal[
    "new", "worse", "inconclusive", "warnings", "fixed", "failing", "may_apply", "known", "notes"
]
_HEADINGS: dict[Kind, str] = {
    "new": "New failures, worst first",
    "worse": "Worse than the base",
    "inconclusive": "Why the run is incomplete",
    "warnings": "New warnings, which do not fail the run",
    "fixed": "Fixed",
    "failing": "Known failures, worst first, which fail the run",
    "may_apply": "Known bugs that did not show, but whose features this server has",
    "known": "Known or pre-existing findings, which do not fail the run",
    "notes": "Notes",
}


class Section(NamedTuple):
    kind: Kind
    heading: str
    findings: dict[int, Finding]
    """By their numbers, which are the same in every form of the report."""
    sentences: Sequence[Topic]


def _kind_of(finding: Finding) -> Kind:
    if all(each.is_known for each in (finding, *finding.others)):
        return "failing" if finding.fails else "known"
    return "new" if finding.fails else "warnings"


def _tally(findings: Sequence[Finding], noun: str) -> str:
    """For example `3 new failures (2 corruptions, 1 hang)`."""
    plurals = {"crash": "crashes", "waste": "waste"}
    parts = (
        f"{n} {plurals[kind]}" if n > 1 and kind in plurals else count(n, kind)
        for kind, n in Counter(finding.consequence for finding in findings).items()
    )
    return f"{count(len(findings), noun)} ({', '.join(parts)})" if findings else ""


def _listed(*parts: str) -> str:
    *others, last = filter(None, parts)
    return f"{', '.join(others)} and {last}" if others else last


def _reason(reason: str) -> Topic:
    """Of a traceback, only the error is shown at first."""
    first, *rest = reason.splitlines() or [""]
    if any(line.lstrip().startswith('File "') for line in rest):
        error = next((line for line in reversed(rest) if line[:1].strip()), "")
        return Topic(f"{first} {error}".strip(), rest)
    return Topic(reason)


def _fixed(report: Report) -> Iterator[str]:
    by_the_change = {
        files.name_of(Path(case.file)): case.fails_on_base
        for case in report.cases
        if case.fails_on_base
    }
    for case, rules in by_the_change.items():
        yield f"FIXED {case} no longer breaks {', '.join(rules)}"
    in_cases = Counter(itertools.chain(*by_the_change.values()))
    for rule, examples in (report.comparison.failed_only_on_base - in_cases).items():
        yield f"FIXED {rule} breaks only on the base in {count(examples, 'example')}"
    for case in (case for case in report.fixed if case not in by_the_change):
        yield f"FIXED {case} passes now, so `kvconform baseline` will drop it"


def _notes(report: Report) -> Iterator[Topic]:
    for case in report.changed:
        yield Topic(f"CHANGED {case} fails in another way, so `kvconform baseline` will replace it")
    yield from map(Topic, report.notes)
    if report.logged_errors and not report.inconclusive:
        remark = "the subject logged errors, which is expected where a case injects a fault"
        yield Topic(remark, report.logged_errors)


def _warned_of(cause: Cause) -> Topic:
    fixed = cause.fixed_in and f"It is fixed in {cause.fixed_in}."
    cure = cause.workaround and f"Workaround: add {cause.workaround}"
    text = " ".join(filter(None, [f"{cause.title}.", cause.consequence, fixed, cure]))
    return Topic(text, [cause.workaround_cost] if cause.workaround_cost else [])


def _verdict(report: Report, findings: dict[Kind, list[Finding]]) -> str:
    if report.verdict == "inconclusive":
        return "No new failure was found, but some checks could not run, so this is not a pass."
    if report.verdict == "fail":
        worse = len(report.worse_than_base)
        found = _listed(
            _tally(findings["new"], "new failure"),
            _tally(findings["failing"], "known failure"),
            f"{count(worse, 'regression')} from the base" * bool(worse),
        )
        return f"The run found {found}."
    numbers = {
        "new warning": len(findings["warnings"]),
        "fixed case": len(report.fixed),
        "known finding": len(findings["known"]),
    }
    besides = [count(number, noun) for noun, number in numbers.items() if number]
    new = "new " * bool(findings["known"])
    lists = f" It lists {_listed(*besides)}." if besides else ""
    if report.may_apply:
        lists += f" {count(len(report.may_apply), 'known bug')} may still affect this server."
    return f"The run found no {new}failure.{lists}"


def _next_step(report: Report, findings: dict[Kind, list[Finding]]) -> str:
    if findings["new"]:
        rule = findings["new"][0].rule
        explains = f" `kvconform rules {rule}` explains its rule." * (rule in RULES)
        return f"Start with finding 1: read the lines that it names, and replay it.{explains}"
    if report.worse_than_base:
        return "Fix each regression. If one is meant, add its feature or rule to `leave_out`."
    if findings["failing"]:
        is_vllms = any(finding.cause for finding in findings["failing"])
        cure = "Upgrade vLLM where a bug is fixed, or apply its workaround."
        cure = cure if is_vllms else "Fix what you can."
        return f"{cure} To accept the rest, run `kvconform baseline`."
    if report.inconclusive:
        return (
            "Remove each cause below, and run again. `kvconform doctor` tests the set-up quickly, "
            "and the output folder's `logs` has what the subject printed."
        )
    if coverage.never_run(report.coverage, "changed"):
        return (
            "Some changed lines never ran, so they were not checked. Search for longer, write a "
            "case that runs them, or, for eviction code, declare `host_tier` under [capabilities]."
        )
    if report.may_apply:
        return "Read the known bugs below, and apply the workaround of each that you cannot risk."
    if findings["warnings"]:
        return "Read the warnings. `--strict` turns them into failures."
    return "Nothing needs fixing. A longer search, such as `run --seconds 600`, finds rarer bugs."


@dataclass(frozen=True)
class Summary:
    verdict: str
    """A sentence. Like the next step and the headings, it has none of the subject's text."""
    next_step: str
    sections: list[Section]
    scope: dict[str, list[Topic]]
    """What was and was not checked, by heading."""

    @classmethod
    def of(cls, report: Report) -> "Summary":
        heads, numbers = by_cause(report.findings), itertools.count(1)
        findings = {kind: [f for f in heads if _kind_of(f) == kind] for kind in _HEADINGS}
        logged = report.logged_errors if report.inconclusive else []
        sentences: dict[Kind, list[Topic]] = {
            "worse": [Topic(f"FAIL {regression}") for regression in report.worse_than_base],
            "inconclusive": [*map(_reason, report.inconclusive)]
            + [Topic(f"logged: {error}", logged[1:]) for error in logged[:1]],
            "fixed": [*map(Topic, _fixed(report))],
            "may_apply": [*map(_warned_of, report.may_apply)],
            "notes": [*_notes(report)],
        }
        sections = [
            Section(kind, text, {next(numbers): f for f in findings[kind]}, sentences.get(kind, ()))
            for kind, text in _HEADINGS.items()
            if findings[kind] or sentences.get(kind)
        ]
        topics = {"Checked": scope.checked(report), "Not checked": scope.not_checked(report)}
        return cls(_verdict(report, findings), _next_step(report, findings), sections, topics)

    @property
    def findings(self) -> list[Finding]:
        return [finding for section in self.sections for finding in section.findings.values()]
