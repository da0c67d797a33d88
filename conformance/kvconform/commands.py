"""What each command does. Each returns its exit status."""

import contextlib
import inspect
import signal
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from kvconform import settings as settings_module
from kvconform.actions import SUITES
from kvconform.cases import files
from kvconform.cases.trust import replay_settings
from kvconform.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.report.model import EXIT_STATUS, Finding, Report
from kvconform.report.text import describe_finding, printable, summarise
from kvconform.rules import RULES
from kvconform.rules.checker import MILD
from kvconform.session import Session, regression_cases
from kvconform.settings import Settings, is_version


def _settings(arguments: Namespace) -> tuple[Settings, Settings]:
    return settings_module.from_file(Path.cwd()), settings_module.from_flags(vars(arguments))


def _show(finding: Finding) -> None:
    print(f"\n{describe_finding(finding)}", flush=True)


@contextlib.contextmanager
def _supervising(report: Report) -> Iterator[Supervisor]:
    """Ctrl-C, or a CI runner's SIGTERM, ends the work but not the command."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(Supervisor()) as supervisor:
        try:
            yield supervisor
        except KeyboardInterrupt:
            report.inconclusive.append("the run was interrupted")


def _conclude(report: Report, out: Path) -> int:
    path = report.write(out)
    print(f"\n{summarise(report)}\nreport: {printable(str(path))}")
    return EXIT_STATUS[report.verdict]


def run(arguments: Namespace) -> int:
    from_file, flags = _settings(arguments)
    settings = from_file.overridden_by(flags)
    cases, report = regression_cases(settings), Report()
    with _supervising(report) as supervisor:
        session = Session(settings, supervisor, _show)
        try:
            suites = session.suites
            print(
                printable(f"{session.title}; {', '.join(suites)}; seed {settings.seed}"), flush=True
            )
            for path, case in cases.items():
                if case.suite in suites:
                    session.run_case(path, case, optional=path.is_relative_to(files.BUNDLED))
            tallies = {suite: session.search(suite) for suite in suites}
            session.require_loads([t for s, t in tallies.items() if SUITES[s].drives == "engine"])
        finally:
            report.absorb(session.report)
    ran = report.stats.examples or any(case.verdict != "skipped" for case in report.cases)
    if not ran and not report.inconclusive:
        report.inconclusive.append("nothing was run")
    return _conclude(report, settings.out)


def replay(arguments: Namespace) -> int:
    from_file, flags = _settings(arguments)
    cases = {path: files.load(path) for path in arguments.case}
    plans = {path: replay_settings(path, case, from_file, flags) for path, case in cases.items()}
    report = Report()
    with _supervising(report) as supervisor:
        for path, settings in plans.items():
            session = Session(settings, supervisor, _show)
            print(printable(f"{path}: {session.title}"), flush=True)
            session.run_case(path, cases[path], optional=False)
            report.absorb(session.report)
            report.stats.examples += 1
    return _conclude(report, from_file.overridden_by(flags).out)


def demo(arguments: Namespace) -> int:
    """Replay each founding bug's case on the faulty variant that has it, and on the reference."""
    settings, report, missed = settings_module.from_flags(vars(arguments)), Report(), []
    with _supervising(report) as supervisor, tempfile.TemporaryDirectory() as scratch:
        control = Session(Settings(out=Path(scratch)), supervisor)
        for path, case in files.load_folder(files.BUNDLED / "founding").items():
            [failure] = [f for f in case.known_failures if f.subject.startswith("reference:")]
            print(f"\n== {case.title}" + (f"\n   {case.source}" if case.source else ""))
            session = Session(
                settings.overridden_by(Settings(subject=failure.subject)), supervisor, _show
            )
            session.run_case(path, case, optional=False)
            verdict = control.run_case(path, case, optional=False).verdict
            print(f"  the same case on the reference: {verdict}")
            if verdict != "pass" or failure.rule not in [f.rule for f in session.report.findings]:
                missed.append(path.stem)
    if missed or report.inconclusive:
        print(f"\nThe demo did not go as it should: {'; '.join(missed + report.inconclusive)}")
        return EXIT_STATUS["inconclusive"]
    print("\nEach fault was caught by its rule, and the reference passed each case.")
    return 0


def rules(arguments: Namespace) -> int:
    for name, checker in RULES.items():
        remark = ""
        if checker.only_if_claimed:
            remark = "; checked only if claimed"
        elif checker.consequence in MILD:
            remark = "; a warning unless claimed or --strict"
        statement = " ".join((inspect.getdoc(checker) or "").split())
        print(f"{name} ({checker.consequence}{remark})")
        print(textwrap.fill(statement, 100, initial_indent="    ", subsequent_indent="    "))
    return 0


def promote(arguments: Namespace) -> int:
    from_file, flags = _settings(arguments)
    case = files.load(arguments.case)
    if case.vllm and not is_version(case.vllm):  # a folder means nothing on another machine
        case = case.model_copy(update={"vllm": None})
    target = from_file.overridden_by(flags).cases / f"{arguments.case.stem}.yaml"
    if target.exists() and files.load(target) != case:
        raise UsageError(f"{target} exists and holds another case; rename one of the two")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            target.write_text(files.dumps(case), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{target}: {error.strerror}") from None
    print(printable(f"{target} now runs with `kvconform run` and `pytest --kvconform`."))
    return 0
