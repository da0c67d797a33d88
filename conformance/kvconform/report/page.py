"""`report.html`: one file that loads nothing and runs nothing."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from kvconform.report import text
from kvconform.report.diagram import Diagram
from kvconform.report.model import Report
from kvconform.report.timeline import Timeline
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
    diagrams = {name: Diagram.of(timeline) for name, timeline in timelines.items()}
    rules = sorted(report.rules.items(), key=lambda item: _STATES.index(item[1]))
    return environment.get_template("page.html.j2").render(
        report=report,
        findings=[(f, diagrams.get(f.trace or "")) for f in report.worst_first],
        rules=[(n, state, RULES[n].statement() if n in RULES else "") for n, state in rules],
        outcome=text.outcome(report),
        effort=text.effort(report.stats),
        suspects=text.SUSPECTS,
        setup_of=text.setup_of,
    )
