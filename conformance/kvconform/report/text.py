"""Findings and verdicts as text for a terminal."""

import math
import textwrap
from collections import Counter
from pathlib import Path

import yaml

from kvconform.cases import files
from kvconform.report.scope import checked, count, not_checked
from kvconform.results.report import Finding, Report, by_cause

_WIDTH = 100
_EVIDENCE_LINES = 40
SUSPECTS = {
    "connector": "the connector, or how the engine serves it (the reference connector passes)",
    "engine": "the engine (the reference connector fails alike in this case)",
    "unknown": "unknown (the reference connector neither passes nor fails alike)",
}


def printable(text: str) -> str:
    """Names and messages come from cases and connectors, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _steps(finding: Finding) -> list[str]:
    lines = [""]
    for number, step in enumerate(finding.steps, 1):
        if lines[-1] and len(lines[-1]) + len(step) > _WIDTH - 10:
            lines.append("")
        lines[-1] += f"{number} {step}   "
    return [line.rstrip() for line in lines]


def setup_of(finding: Finding) -> str:
    text = yaml.safe_dump(finding.setup, default_flow_style=True, sort_keys=False, width=math.inf)
    return text.strip()


def at_scale(finding: Finding) -> str:
    if not finding.departures:
        return "it fails with serving block sizes and vLLM's defaults too"
    needs = yaml.safe_dump(finding.departures, default_flow_style=True, width=math.inf).strip()
    return f"of the departures from vLLM's sizes and defaults, this case needs {needs}"


def about_the_cause(finding: Finding) -> dict[str, str]:
    """By heading, what is known of the cause that the finding matches."""
    if not (cause := finding.cause):
        return {}
    workaround = cause.workaround and f"add {cause.workaround}"
    texts = {
        "Known cause": f"{cause.title}. {cause.consequence}",
        "Fixed in": f"vLLM {cause.fixed_in}" if cause.fixed_in else "no release yet",
        "Workaround": workaround or "none is known among the flags of `vllm serve`",
        "Its cost": cause.workaround_cost,
        "Upstream": cause.upstream,
    }
    return {heading: text for heading, text in texts.items() if text}


def describe_finding(finding: Finding) -> str:
    known = "  (a known failure)" if finding.known and not finding.baselined else ""
    known = "  (pre-existing)" if finding.preexisting else known
    known = "  (new)" if finding.new and finding.warning else known
    evidence = finding.evidence.splitlines()
    if left_out := len(evidence[_EVIDENCE_LINES:]):
        evidence[_EVIDENCE_LINES:] = [f"[{count(left_out, 'more line')} in the report]"]
    body = [
        *finding.message.splitlines(),
        *(f"{heading.lower()}: {text}" for heading, text in about_the_cause(finding).items()),
        f"case: {finding.title}" if finding.title else "",
        f"setup: {setup_of(finding)}" if finding.setup else "",
        f"as a server: {finding.serve_line}" if finding.serve_line else "",
        *_steps(finding),
        *evidence,
        *map(str, finding.lines),
        *(f"logged: {error}" for error in finding.logged_errors),
        f"where: {finding.where}",
        f"suspect: {SUSPECTS[finding.suspect]}" if finding.suspect else "",
        f"at scale: {at_scale(finding)}; {finding.scaled_case}" if finding.scaled_case else "",
        f"it may not repeat: it came back in {finding.rate} replays" if finding.rate else "",
        f"the same, it seems, in {count(len(finding.others), 'more case')}" * bool(finding.others),
        "" if finding.reduced else "reducing was cut short; `replay --reduce` goes on",
        f"link: {finding.link}" if finding.link else "",
        f"replay: {finding.replay}",
    ]
    title = f"{finding.label} {finding.rule} ({finding.consequence})  {finding.subject}{known}"
    return printable("\n".join([title, *(f"  {line}" for line in body if line)]))


def outcome(report: Report) -> str:
    causes = by_cause(report.findings)
    parts = [
        count(sum(finding.fails for finding in causes), "finding"),
        count(sum(finding.warning for finding in causes), "warning"),
    ]
    if new := sum(finding.warning and finding.new for finding in causes):
        parts[-1] += f" ({new} new)"
    if report.worse_than_base:
        parts.append(f"worse than the base in {count(len(report.worse_than_base), 'way')}")
    if listed := sum(finding.baselined and not finding.preexisting for finding in causes):
        parts.append(f"{listed} in the baseline")
    if preexisting := sum(finding.preexisting and not finding.warning for finding in causes):
        parts.append(f"{preexisting} pre-existing")
    if report.fixed:
        parts.append(f"{len(report.fixed)} fixed")
    return ", ".join(parts)


def what_has_changed(report: Report) -> list[str]:
    """Since the base, and since the baseline."""
    by_the_change = {files.name_of(Path(c.file)): c.fails_on_base for c in report.cases}
    by_the_change = {name: rules for name, rules in by_the_change.items() if rules}
    in_examples = report.comparison.failed_only_on_base - Counter(
        rule for case in report.cases for rule in case.fails_on_base
    )
    return [
        *(f"FAIL worse than the base: {regression}" for regression in report.worse_than_base),
        *(
            f"FIXED: {case} passes, and breaks {', '.join(rules)} on the base"
            for case, rules in by_the_change.items()
        ),
        *(
            f"FIXED: {rule} is broken only on the base in {count(examples, 'example')}"
            for rule, examples in in_examples.items()
        ),
        *(
            f"FIXED: {case} passes now; `kvconform baseline` drops it"
            for case in report.fixed
            if case not in by_the_change
        ),
        *(
            f"CHANGED: {case} fails in another way than listed; `kvconform baseline` refreshes it"
            for case in report.changed
        ),
    ]


def _wrapped(heading: str, text: str) -> list[str]:
    return textwrap.wrap(
        f"{heading}: {text}", _WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )


def summarise(report: Report) -> str:
    lines = [f"note: {note}" for note in (*report.reasons("left out"), *report.notes)]
    if report.inconclusive:
        lines += [f"logged: {error}" for error in report.logged_errors]
    elif report.logged_errors:
        lines.append(f"note: the subject logged errors, such as {report.logged_errors[0]}")
    lines += [f"inconclusive: {textwrap.indent(r, '  ').lstrip()}" for r in report.inconclusive]
    if set(report.rules.values()) != {"not exercised"}:  # or nothing ran, and the reason is above
        lines += [line for text in checked(report) for line in _wrapped("checked", text)]
        lines += [line for text in not_checked(report) for line in _wrapped("not checked", text)]
    lines += what_has_changed(report)
    return printable("\n".join([*lines, f"{report.verdict.upper()}: {outcome(report)}"]))
