"""What a run checked, and what it did not check and why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.results import coverage
from kvconform.results.comparison import OVERALL
from kvconform.results.report import NOT_EXERCISED, Report
from kvconform.rules import RULES

_MOST_NAMED = 3


class Topic(NamedTuple):
    """A phrase that is always shown, and the detail behind it."""

    phrase: str
    details: Sequence[str] = ()
    advice: str = ""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _effort(report: Report) -> Iterator[str]:
    nouns = ("load", "store", "preemption")
    yield ", ".join(count(getattr(report.stats, f"{noun}s"), noun) for noun in nouns)
    if steps := report.stats.real_worker_steps:
        yield f"{count(steps, 'step')} ran on vLLM's own worker"
    if cases := Counter(case.verdict for case in report.cases if case.verdict != "skipped"):
        yield "saved cases: " + ", ".join(f"{n} {verdict}" for verdict, n in cases.items())
    if report.violations:
        yield (
            f"failures in all: {report.violations.total()}, of which {report.suppressed.total()} "
            "also happen on the base, are in the baseline, or are bugs of vLLM's engine"
        )
    yield from (
        f"{rule}: {state}" for rule, state in report.rules.items() if state != NOT_EXERCISED
    )
    yield from (f"{count(n, 'example')} reached {what}" for what, n in report.reach.items() if n)


def checked(report: Report) -> list[Topic]:
    rules = Counter(report.rules.values())
    if not (rules["held"] or rules["broken"]):
        return [Topic("no rule")]
    cases = sum(case.verdict != "skipped" for case in report.cases)
    phrase = (
        f"{count(rules['held'], 'rule')} held and {rules['broken']} broke, in "
        f"{count(report.stats.examples, 'example')} and {count(cases, 'saved case')} "
        f"({count(report.stats.steps, 'step')})"
    )
    topics = [Topic(phrase, list(_effort(report)))]
    if compared := report.comparison.examples[OVERALL]:
        hits, on_base = report.comparison.hit_tokens, report.comparison.hit_tokens_on_base
        detail = f"they hit {hits[OVERALL]} tokens here, and {on_base[OVERALL]} on {report.against}"
        topics.append(Topic(f"{compared} of them also ran on the base", [detail]))
    if report.coverage:
        topics.append(Topic(coverage.summary(report.coverage)))
    return topics


def _why_idle(rule: str) -> str:
    if rule not in RULES:
        return f"{rule}: none of its events came"
    return (
        f"{rule}: no example met all of its conditions, such as {RULES[rule].requires.description}"
    )


def _unchosen(report: Report) -> Iterator[Topic]:
    if suites := [suite for suite in SUITES if report.suites and suite not in report.suites]:
        advice = "The subject does not have them, or `--suite` chose others."
        yield Topic(f"{count(len(suites), 'suite')} ({', '.join(suites)})", advice=advice)
    for total in sorted({total for _, total in report.shards}):
        if others := [
            f"{i}/{total}" for i in range(1, total + 1) if (i, total) not in report.shards
        ]:
            advice = "`kvconform merge` joins the reports of all shards."
            yield Topic(f"the other shards, {_some(others)}", advice=advice)


def not_checked(report: Report) -> list[Topic]:
    """Those of the run's gaps that still allow a pass."""
    topics = [Topic(reason) for reason in report.unseen]
    for kind in coverage.AIMED:
        if unrun := coverage.never_run(report.coverage, kind):
            advice = "A pass says nothing about these lines. Write a case that runs them."
            topics.append(Topic(f"{kind} lines that never ran: {_some(unrun)}", unrun, advice))
    has_run = any(report.reach.values())
    lists = {
        ("feature", " left out or replaced", ""): report.reasons("left out"),
        ("rule", "", "`kvconform rules NAME` says what a rule needs."): [
            _why_idle(rule) for rule, state in report.rules.items() if state == NOT_EXERCISED
        ],
        ("skipped case", "", "These bundled cases do not apply, and need no action."): [
            f"{files.name_of(Path(case.file))}: {case.reason}"
            for case in report.cases
            if case.verdict == "skipped"
        ],
        ("situation", " never reached", "A longer search may reach those that can occur."): [
            name for name, examples in report.reach.items() if has_run and not examples
        ],
        ("function", " never entered", "`--target FILE:FUNCTION` aims the search at one."): [
            f"{path}:{name}"
            for path, file in report.coverage.items()
            for name in file.never_entered
        ],
        ("exemption", " from a rule", "A rule skips a check where either answer is right."): [
            f"{reason} ({count(n, 'example')})" for reason, n in report.exemptions.most_common()
        ],
    }
    for (noun, rest, advice), details in lists.items():
        topics += [Topic(count(len(details), noun) + rest, details, advice)] * bool(details)
    if lifted := report.stats.lifted_holds:
        topics.append(Topic(f"{count(lifted, 'hold')} that the device had to lift early"))
    return [*topics, *_unchosen(report)]
