"""Says whether a connector can be judged here, before any time is spent on a search."""

from collections.abc import Callable
from pathlib import Path

from kvconform.cases.format import Case
from kvconform.core.features import OPTIONS
from kvconform.report.text import describe_finding
from kvconform.results.report import EXIT_STATUS, unexcused
from kvconform.runner.session import Session

_NO_HIT = (
    "a stored prompt was never hit, at any length up to 2,048 tokens. Check that the connector "
    "reaches its store, that kv_role lets it both save and load, and the shapes under [model]"
)

_IN_VLLMS_WORDS = {"adapter": "LoRA adapters", "image": "images", "streams": "streaming input"}


def _say_problem(problem: str, say: Callable[[str], None]) -> None:
    say("PROBLEM  " + problem.replace("\n", "\n         "))


def examine(session: Session, say: Callable[[str], None]) -> int:
    say(f"...      loading {session.settings.subject_name}, and trying it out")
    subject = session.subject
    say(f"ok       {session.title}")
    for loaded in subject.loaded:
        say(f"ok       loaded {loaded}")
    for line in subject.space.model.description if subject.space.model else ():
        say(f"model    {line}")
    if deployment := session.settings.deployment:
        options = (
            key for key in subject.always_on if key in OPTIONS and key not in deployment.keys
        )
        fixed = {**dict.fromkeys([*options, *deployment.always], True), **deployment.keys}
        kept = (key if value is True else f"{key} {value}" for key, value in fixed.items())
        say(f"kept     {', '.join([subject.name, *deployment.kept, *kept])}")
        for line in deployment.shrunk:
            say(f"shrunk   {line}")
        if deployment.requests_off:
            unused = ", ".join(_IN_VLLMS_WORDS.get(name, name) for name in deployment.requests_off)
            say(f"off      {unused}: the line's flags let no client use these")
    for service in session.settings.service:
        say(f"ok       service {service.label} is ready")
    for note in subject.notes:
        say(f"note     {note}")
    for error in subject.logged_errors:
        say(f"logged   {error}")
    problems = [*subject.problems, *subject.unmodelled, *filter(None, [subject.out_of_reach])]
    for problem in problems:
        _say_problem(problem, say)
    if problems:
        return EXIT_STATUS["inconclusive"]
    say(f"ok       suites: {', '.join(subject.suites)}")
    report = session.report
    if proven := session.prove() if subject.suites else []:
        say(f"ok       {len(proven)} features passed their round trips on the reference connector")
    for reason in report.inconclusive:
        _say_problem(reason, say)
    if "stores" not in subject.suites or report.inconclusive:
        return EXIT_STATUS[report.verdict]
    say("...      storing a prompt, and asking for it again")
    session.run_case(Path("the round trip"), Case.model_validate(subject.round_trip), False)
    if report.verdict == "pass":
        session.replay_what_probing_saw()
    for finding in report.findings:
        say(f"\n{describe_finding(finding)}")
    if report.verdict == "pass":
        say("ok       no call that kvconform does not model")
        report.add_gaps([] if report.stats.loads else unexcused(_NO_HIT))
    for error in (error for error in report.logged_errors if error not in subject.logged_errors):
        say(f"logged   {error}")
    for reason in report.inconclusive:
        _say_problem(reason, say)
    if report.verdict == "pass":
        say("ok       a prompt was stored, hit and loaded, and its KV was right")
    return EXIT_STATUS[report.verdict]
