"""`report.html`: one file that loads nothing and runs nothing."""

import functools
from collections.abc import Mapping
from pathlib import Path

import jinja2

from kvconform.cases import files
from kvconform.report import scope, text
from kvconform.report.diagram import Diagram
from kvconform.report.findings import replay_command_from
from kvconform.results.report import Report, by_cause
from kvconform.results.timeline import Timeline
from kvconform.rules import RULES

_STATES = ("broken", "held", "not exercised")


def render(report: Report, timelines: Mapping[str, Timeline]) -> str:
    """`timelines` are by the findings' `trace`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    causes = by_cause(report.findings)
    timelines_shown = (timelines.get(finding.trace or "") for finding in causes)
    diagrams = [Diagram.of(t) if t and t.marks else None for t in timelines_shown]
    rules = sorted(report.rules.items(), key=lambda item: _STATES.index(item[1]))
    return environment.get_template("page.html.j2").render(
        report=report,
        findings=list(zip(causes, diagrams, strict=True)),
        rules=[(n, state, RULES.get(n)) for n, state in rules],
        outcome=text.outcome(report),
        checked=scope.checked(report),
        not_checked=[*report.reasons("left out"), *scope.not_checked(report)],
        what_has_changed=text.what_has_changed(report),
        replay_here=functools.partial(replay_command_from, "."),
        name_of=lambda file: files.name_of(Path(file)),
        suspects=text.SUSPECTS,
        setup_of=text.setup_of,
        at_scale=text.at_scale,
        about_the_cause=text.about_the_cause,
    )
