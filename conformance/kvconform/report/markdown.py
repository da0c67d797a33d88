"""`summary.md`, for a CI job's summary page. Whatever a case or a connector says is fenced."""

import re

from kvconform.report.summary import Summary
from kvconform.report.text import in_brief, in_detail, lines_of, printable
from kvconform.results.report import Report

# GitHub drops a summary of more than 1 MiB.
_MAX_CHARACTERS = 60_000


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str, language: str = "text") -> str:
    text = printable(text).strip("\n")
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: str) -> str:
    """An inline span, within which nothing is markup, a link or a mention."""
    text = printable(text).replace("\n", " ")
    ticks, space = _backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _block(text: str) -> str:
    cut = "\n[the rest is in report.html]" * (len(text) > _MAX_CHARACTERS)
    return fenced(printable(text)[:_MAX_CHARACTERS] + cut)


def render(report: Report) -> str:
    summary = Summary.of(report)
    parts = [
        f"## kvconform: {report.verdict.upper()}",
        summary.verdict,
        f"Next: {summary.next_step}",
        *[f"Tested: {code(report.title)}"] * bool(report.title),
    ]
    for section in summary.sections:
        lines = lines_of(section, in_full=section.kind == "new")
        parts += [f"### {section.heading}", _block("\n".join(lines))]
    parts += ["### Scope", _block("\n".join(in_brief(summary)))]
    for heading, topics in summary.scope.items():
        details = f"<details><summary>{heading}, in detail</summary>"
        parts += [details, _block(in_detail(topics)), "</details>"] * bool(topics)
    return "\n\n".join(parts) + "\n"
