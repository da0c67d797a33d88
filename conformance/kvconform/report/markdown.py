"""`summary.md`, for a CI job's summary page. Whatever a case or a connector says is fenced."""

import re

from kvconform.report.scope import checked, not_checked
from kvconform.report.text import about_the_baseline, describe_finding, outcome, printable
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
    if news := about_the_baseline(report):
        parts += ["### The baseline", _fenced("\n".join(news))]
    for heading, sentences in (("Checked", checked(report)), ("Not checked", not_checked(report))):
        parts += [f"### {heading}", _fenced("\n".join(sentences))]
    rows = ["| Rules | |", "|---|---|"]
    for state in ("broken", "held", "not exercised"):
        names = [_plain(rule) for rule, its_state in report.rules.items() if its_state == state]
        rows += [f"| {len(names)} {state} | {', '.join(names)} |"] * bool(names)
    return "\n\n".join([*parts, "\n".join(rows)]) + "\n"
