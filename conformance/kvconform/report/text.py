"""Findings and verdicts as text for a terminal."""

import math
import textwrap
from collections import Counter

import yaml

from kvconform.report.model import Finding, Report, Stats

_WIDTH = 100
_EVIDENCE_LINES = 40
SUSPECTS = {
    "connector": "the connector (the reference connector passes this case)",
    "engine": "the engine (the reference connector breaks the same rule in this case)",
    "unknown": "unknown (the reference connector neither passes nor breaks the same rule)",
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


def describe_finding(finding: Finding) -> str:
    known = "  (a known failure)" if finding.known and not finding.baselined else ""
    body = [
        *finding.message.splitlines(),
        f"case: {finding.title}" if finding.title else "",
        f"setup: {setup_of(finding)}" if finding.setup else "",
        *_steps(finding),
        *finding.evidence.splitlines()[:_EVIDENCE_LINES],
        f"where: {finding.where}",
        f"suspect: {SUSPECTS[finding.suspect]}" if finding.suspect else "",
        f"it depends on real time, and came back in {finding.rate} replays" if finding.rate else "",
        f"link: {finding.link}" if finding.link else "",
        f"replay: {finding.replay}",
    ]
    title = f"{finding.label} {finding.rule} ({finding.consequence})  {finding.subject}{known}"
    return printable("\n".join([title, *(f"  {line}" for line in body if line)]))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(heading: str, names: list[str]) -> list[str]:
    text = f"{heading}: {', '.join(names)}" if names else ""
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def effort(stats: Stats) -> str:
    nouns = ("example", "step", "load", "store", "preemption")
    return ", ".join(count(getattr(stats, f"{noun}s"), noun) for noun in nouns)


def outcome(report: Report) -> str:
    failures = count(sum(finding.fails for finding in report.findings), "finding")
    warnings = count(sum(finding.warning for finding in report.findings), "warning")
    baselined = sum(finding.baselined for finding in report.findings)
    return f"{failures}, {warnings}" + (f", {baselined} in the baseline" if baselined else "")


def summarise(report: Report) -> str:
    rules, cases = Counter(report.rules.values()), Counter(case.verdict for case in report.cases)
    lines = [f"note: {note}" for note in report.notes]
    if lifted := report.stats.lifted_holds:
        lines.append(f"note: the device had to lift {count(lifted, 'hold')} early")
    lines += [f"FIXED: {case} passes now; `kvconform baseline` drops it" for case in report.fixed]
    lines += [f"inconclusive: {textwrap.indent(r, '  ').lstrip()}" for r in report.inconclusive]
    if any(report.reach.values()):
        reached = [f"{situation} ({n})" for situation, n in report.reach.items() if n]
        lines += _listed("reached", reached)
        lines += _listed("never reached", [name for name, n in report.reach.items() if not n])
    if rules["held"] or rules["broken"]:  # otherwise nothing ran, and the reason is above
        idle = [rule for rule, state in report.rules.items() if state == "not exercised"]
        lines += _listed("not exercised", idle)
    if cases:
        lines.append("cases: " + ", ".join(f"{n} {verdict}" for verdict, n in cases.items()))
    lines += [
        effort(report.stats),
        "rules: " + ", ".join(f"{rules[s]} {s}" for s in ("held", "broken", "not exercised")),
        f"{report.verdict.upper()}: {outcome(report)}",
    ]
    return printable("\n".join(lines))
