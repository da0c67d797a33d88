"""`report.html`: one file that loads nothing and runs nothing."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from kvconform.report.diagram import Diagram
from kvconform.report.facts import facts_of, gist
from kvconform.report.findings import replay_command_from
from kvconform.report.summary import Summary
from kvconform.report.text import printable
from kvconform.results.report import Report
from kvconform.results.timeline import Timeline
from kvconform.rules import RULES


def _prose(text: str) -> Markup:
    """Escapes the text, and sets what it has between backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def render(report: Report, timelines: Mapping[str, Timeline], logs: Sequence[str]) -> str:
    """`timelines` are by the findings' `trace`, and `logs` are paths within the output folder."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["prose"] = _prose
    environment.globals.update(
        diagram_of=Diagram.of,
        facts_of=facts_of,
        gist=gist,
        replay_here=functools.partial(replay_command_from, "."),
    )
    return environment.get_template("page.html.j2").render(
        report=report, summary=Summary.of(report), timelines=timelines, logs=logs, rules=RULES
    )
