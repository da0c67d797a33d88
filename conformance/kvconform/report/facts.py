"""What is said about one finding. The terminal, the page and the issue text lay these facts out."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import yaml

from kvconform.results.report import Cause, Finding
from kvconform.rules.examples import examples

_SUSPECTS = {
    "connector": "the connector, because the reference connector passes this case",
    "engine": "the engine, because the reference connector fails in the same way",
    "unknown": "unknown, because the reference connector neither passes nor fails in the same way",
}
AS_A_SERVER, STEPS = "as a server", "steps"


class Fact(NamedTuple):
    label: str
    text: str
    form: Literal["prose", "code", "command", "block"] = "prose"
    """A command must stay on one line, and a block keeps its own lines."""


def _inline(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, default_flow_style=True, sort_keys=False, width=math.inf).strip()


def gist(finding: Finding) -> str:
    """One line that tells a finding from the others."""
    return finding.cause.title if finding.cause else finding.message.partition("\n")[0]


def workaround(cause: Cause) -> Fact:
    if cause.workaround:
        return Fact("workaround", f"add {cause.workaround}", "command")
    return Fact("workaround", "no flag of `vllm serve` is known to avoid this bug")


def _about_the_cause(cause: Cause) -> Iterator[Fact]:
    yield Fact("known cause", f"{cause.title}. {cause.consequence}")
    yield Fact("fixed in", f"vLLM {cause.fixed_in}" if cause.fixed_in else "no release yet")
    yield workaround(cause)
    yield Fact("its cost", cause.workaround_cost or "")
    yield Fact("upstream", cause.upstream or "")


def _at_scale(finding: Finding) -> str:
    but = f", except for {_inline(finding.departures)}" if finding.departures else ""
    return f"{finding.scaled_case} fails with serving block sizes and vLLM's defaults{but}"


def about_the_code(finding: Finding) -> list[Fact]:
    """Where to look for the bug."""
    facts = [
        Fact(line.role, f"{line.site} in {' < '.join(line.functions)}", "code")
        for line in finding.lines
    ]
    facts += [Fact("logged", error, "code") for error in finding.logged_errors]
    if ".py:" in finding.where and not finding.lines:  # otherwise it is only the subject's name
        facts.append(Fact("where", finding.where, "code"))
    if finding.suspect:
        facts.append(Fact("suspect", finding.suspect_reason or _SUSPECTS[finding.suspect]))
    example = examples().get(finding.rule)
    if example and example.names_a_hook and finding.suspect != "engine":
        facts.append(Fact("hooks to check", example.hooks))
    return facts


def facts_of(finding: Finding) -> list[Fact]:
    steps = "\n".join(f"{number} {step}" for number, step in enumerate(finding.steps, 1))
    is_cut_short = not (finding.reduced or finding.baselined or finding.preexisting)
    facts = [
        Fact("status", "the base fails in the same way" * finding.preexisting),
        Fact("status", "the base does not fail in this way" * finding.new),
        *(_about_the_cause(finding.cause) if finding.cause else ()),
        Fact("case", finding.title or ""),
        Fact("setup", _inline(finding.setup) if finding.setup else "", "code"),
        Fact(AS_A_SERVER, finding.serve_line or "", "command"),
        Fact(STEPS, steps, "block"),
        Fact("evidence", finding.evidence, "block"),
        *about_the_code(finding),
        Fact("at scale", _at_scale(finding) if finding.scaled_case else ""),
        Fact("repeats", f"in {finding.rate} replays" if finding.rate else ""),
        Fact("reducing", "was cut short; add `--reduce` to the replay command" * is_cut_short),
        Fact("link", finding.link or ""),
    ]
    return [fact for fact in facts if fact.text]
