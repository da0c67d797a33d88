"""`summary.md`, for a CI job's summary page. Whatever a case or a connector says is fenced."""

import re

from kvconform.report.scope import checked, not_checked
from kvconform.report.text import describe_finding, outcome, printable, what_has_changed
from kvconform.results.report import Report, by_cause

# GitHub drops a summary of more than 1 MiB.
_MAX_FINDINGS = 25
_MAX_CHARACTERS = 8000


def _fenced(text: str) -> str:
    text = printable(text)[:_MAX_CHARACTERS]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _plain(name: str) -> str:
    return re.sub(r"[^a-z -]", "", name)


def render(report: Report) -> str:
    parts = [
        f"## kvconform: {report.verdict.upper()}",
        _fenced(report.title),
        f"{outcome(report)}.",
    ]
    causes = by_cause(report.findings)
    if report.inconclusive:
        parts += [
            "### Inconclusive",
            _fenced("\n".join(report.inconclusive + report.logged_errors)),
        ]
    for finding in causes[:_MAX_FINDINGS]:
        parts.append(f"### {finding.label} {_plain(finding.rule)} ({finding.consequence})")
        parts.append(_fenced(describe_finding(finding)))
    if rest := causes[_MAX_FINDINGS:]:
        parts.append(f"{len(rest)} more are in `report.html`.")
    if news := what_has_changed(report):
        parts += ["### What has changed", _fenced("\n".join(news))]
    scope = {
        "Checked": checked(report),
        "Not checked": [*report.reasons("left out"), *not_checked(report)],
        "Notes": report.notes,
    }
    for heading, sentences in scope.items():
        parts += [f"### {heading}", _fenced("\n".join(sentences))] * bool(sentences)
    rows = ["| Rules | |", "|---|---|"]
    for state in ("broken", "held", "not exercised"):
        names = [_plain(rule) for rule, its_state in report.rules.items() if its_state == state]
        rows += [f"| {len(names)} {state} | {', '.join(names)} |"] * bool(names)
    return "\n\n".join([*parts, "\n".join(rows)]) + "\n"
