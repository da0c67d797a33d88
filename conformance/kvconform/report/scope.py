"""What a run checked, and what it did not and why, in a few sentences."""

from collections import Counter

from kvconform.cases.actions import SUITES
from kvconform.results import coverage
from kvconform.results.comparison import OVERALL
from kvconform.results.report import Report
from kvconform.rules import RULES

_MOST_NAMED = 4


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def checked(report: Report) -> list[str]:
    rules, cases = Counter(report.rules.values()), Counter(case.verdict for case in report.cases)
    nouns = ("example", "step", "load", "store", "preemption")
    effort = ", ".join(count(getattr(report.stats, f"{noun}s"), noun) for noun in nouns)
    ran = ", ".join(f"{n} {verdict}" for verdict, n in cases.items() if verdict != "skipped")
    sentences = [
        f"{count(rules['held'], 'rule')} held and {rules['broken']} broke, in {effort}"
        + (f"; cases: {ran}" if ran else "")
    ]
    if steps := report.stats.real_worker_steps:
        sentences.append(f"{count(steps, 'step')} on vLLM's own worker")
    if compared := report.comparison.examples[OVERALL]:
        hits, on_base = report.comparison.hit_tokens, report.comparison.hit_tokens_on_base
        sentences.append(
            f"{compared} cases and examples also ran on {report.against}: {hits[OVERALL]} tokens "
            f"were hit here, and {on_base[OVERALL]} there"
        )
    if report.coverage:
        sentences.append(coverage.summary(report.coverage))
    if report.violations:
        suppressed = (
            f", of which {report.suppressed.total()} suppressed" if report.suppressed else ""
        )
        base = f"; each failure was tried on {report.against}" if report.against else ""
        sentences.append(f"{count(report.violations.total(), 'violation')}{suppressed}{base}")
    return sentences


def not_checked(report: Report) -> list[str]:
    sentences = list(report.unseen)
    if left_out := [suite for suite in SUITES if report.suites and suite not in report.suites]:
        sentences.append(f"suites that were not chosen, or that it lacks: {', '.join(left_out)}")
    for total in sorted({total for _, total in report.shards}):
        if others := [
            f"{i}/{total}" for i in range(1, total + 1) if (i, total) not in report.shards
        ]:
            sentences.append(f"the other shards, {_some(others)}")
    if skipped := Counter(case.reason for case in report.cases if case.verdict == "skipped"):
        [(reason, times)] = skipped.most_common(1)
        more = "; the report has each reason" * (times < skipped.total())
        sentences.append(
            f"{count(skipped.total(), 'case')} skipped, {times} because {reason}{more}"
        )
    idle: dict[str, list[str]] = {}
    for rule in (rule for rule, state in report.rules.items() if state == "not exercised"):
        if rule in RULES:
            idle.setdefault(RULES[rule].requires.description, []).append(rule)
        else:
            sentences.append(f"{rule}, because none of its events came")
    if idle:
        wants = _some(sorted(idle, key=lambda wanted: -len(idle[wanted])))
        sentences.append(f"{count(sum(map(len, idle.values())), 'rule')}, for want of {wants}")
    never = [name for name, examples in report.reach.items() if not examples]
    if never and any(report.reach.values()):
        sentences.append(f"never reached: {_some(never)}")
    for kind in coverage.AIMED:
        if unrun := coverage.never_run(report.coverage, kind):
            sentences.append(f"{kind} lines that never ran: {_some(unrun)}")
    if unentered := [name for file in report.coverage.values() for name in file.never_entered]:
        sentences.append(f"functions never entered: {_some(unentered)}")
    if report.exemptions:
        sentences.append(
            f"rules made {count(report.exemptions.total(), 'exemption')}; the report says why"
        )
    if lifted := report.stats.lifted_holds:
        sentences.append(f"the device had to lift {count(lifted, 'hold')} early")
    return sentences
