"""Findings and the summary as text for a terminal."""

import textwrap
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from kvconform.report.facts import AS_A_SERVER, STEPS, Fact, facts_of, gist, workaround
from kvconform.report.scope import Topic, count
from kvconform.report.summary import Kind, Section, Summary
from kvconform.results.report import Finding, Report

WIDTH = 120
EVERY_FINDING: tuple[Kind, ...] = ("new", "warnings", "failing", "known")
NEW_FAILURES: tuple[Kind, ...] = ("new",)
_EVIDENCE_LINES = 40
# With the heading of a run and its progress, the summary of a pass then fits 40 lines.
_LINES_OF_A_PASS = 31
_MAY_BE_CUT: tuple[Kind, ...] = ("warnings", "fixed", "known")
_LEAST_SHOWN = 3


def printable(text: str) -> str:
    """Escapes control characters, so that a case or a connector cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str, ending: str = "") -> str:
    """Cuts the text, so that it fits the width with the whole of its ending."""
    text, room = printable(text), WIDTH - len(ending)
    return (text if len(text) <= room else f"{text[: room - 3]}...") + ending


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def _lines_of(fact: Fact) -> list[str]:
    if fact.form == "command":
        return [f"  {fact.label}: {fact.text}"]
    if fact.form != "block":
        return _wrapped(f"{fact.label}: {fact.text}", "  ")
    lines = fact.text.splitlines()
    if fact.label == STEPS:
        rows = [""]
        for step in lines:
            rows += [""] * bool(rows[-1] and len(rows[-1]) + len(step) > WIDTH - 2)
            rows[-1] += f"{step}   "
        lines = [row.rstrip() for row in rows]
    elif left_out := len(lines[_EVIDENCE_LINES:]):
        lines[_EVIDENCE_LINES:] = [f"[{count(left_out, 'more line')} in the report]"]
    return [f"  {line}" for line in lines]


def _name(finding: Finding) -> str:
    return f"{finding.label} {finding.rule} ({finding.consequence})"


def describe_finding(finding: Finding, verbose: bool = False) -> str:
    facts = (fact for fact in facts_of(finding) if verbose or fact.label != AS_A_SERVER)
    lines = [
        f"{_name(finding)}  {finding.subject}",
        *(f"  {line}" for line in finding.message.splitlines()),
        *(line for fact in facts for line in _lines_of(fact)),
        f"  replay: {finding.replay}",
    ]
    if finding.others:
        lines.append(f"  {count(len(finding.others), 'more case')} may have the same cause")
    if verbose:
        lines += [textwrap.indent(describe_finding(f, True), "    ") for f in finding.others]
    return printable("\n".join(lines))


def _topic(topic: Topic, verbose: bool) -> Iterator[str]:
    yield from (f"  {line}" for line in topic.phrase.splitlines())
    yield from (f"    {line}" for line in (topic.advice, *topic.details) if verbose and line)


def lines_of(section: Section, in_full: bool, verbose: bool = False) -> Iterator[str]:
    """Without the heading."""
    first_with: dict[str, int] = {}
    for number, finding in section.findings.items():
        whose = " in vLLM's engine" * (finding.suspect == "engine" and finding.warning)
        line, cause = f"{number:3}. {_name(finding)}{whose}: {gist(finding)}", finding.cause
        if in_full:
            yield f"{number}. {describe_finding(finding, verbose)}\n"
        elif not cause:
            yield one_line(line)
        elif (first := first_with.setdefault(cause.title, number)) != number:
            yield one_line(line, f" (the same bug as finding {first})")
        else:
            yield one_line(line, f" (fixed in {cause.fixed_in})" if cause.fixed_in else "")
            if finding.fails and cause.workaround:
                yield from (f"   {line}" for line in _lines_of(workaround(cause)))
    for topic in section.sentences:
        if verbose or section.kind in ("worse", "inconclusive"):
            yield from _topic(topic, verbose)
        elif section.kind == "fixed":
            yield one_line(f"  {topic.phrase}")
        else:
            yield from _wrapped(topic.phrase, "  ")


def in_detail(topics: Iterable[Topic]) -> str:
    return "\n".join(line for topic in topics for line in _topic(topic, verbose=True))


def in_brief(summary: Summary) -> list[str]:
    """What was and was not checked."""
    phrases = {h: "; ".join(t.phrase for t in topics) for h, topics in summary.scope.items()}
    return [line for h, text in phrases.items() if text for line in _wrapped(f"{h}: {text}.")]


def last_line(report: Report, page: Path) -> str:
    """Repeats the verdict, which may have scrolled away, and says where the details are."""
    return printable(f"{report.verdict.upper()}; for the details, add -v or open {page}")


def _cut(bodies: dict[Kind, list[str]], room: int) -> None:
    """Shortens the longest lists that have no bearing on the verdict, until all fit."""
    shown = {kind: len(bodies[kind]) for kind in _MAY_BE_CUT if kind in bodies}
    excess = sum(map(len, bodies.values())) - room
    while excess > 0 and shown and max(shown.values()) > _LEAST_SHOWN:
        shown[max(shown, key=shown.__getitem__)] -= 1
        excess -= 1
    for kind, lines in shown.items():
        if lines < len(bodies[kind]):
            bodies[kind][lines - 1 :] = [f"  and {len(bodies[kind]) - lines + 1} more"]


def summarise(
    report: Report, verbose: bool = False, in_full: Collection[Kind] = NEW_FAILURES
) -> str:
    """Findings of the kinds `in_full` are printed with their evidence, and others as one line."""
    summary, in_full = Summary.of(report), EVERY_FINDING if verbose else in_full
    head = _wrapped(f"{report.verdict.upper()}: {summary.verdict}")
    head += _wrapped(f"Next: {summary.next_step}")
    bodies = {s.kind: [*lines_of(s, s.kind in in_full, verbose)] for s in summary.sections}
    if verbose:
        tail = [f"{heading}:\n{in_detail(topics)}" for heading, topics in summary.scope.items()]
    else:
        tail = in_brief(summary)
        if report.verdict == "pass" and "known" not in in_full:
            _cut(bodies, _LINES_OF_A_PASS - len(head) - len(tail) - 2 * len(bodies) - 1)
    sections = ([f"{s.heading}:", *bodies[s.kind]] for s in summary.sections)
    return printable("\n\n".join("\n".join(part).rstrip() for part in (head, *sections, tail)))
