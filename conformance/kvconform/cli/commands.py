"""What each command does. Each returns its exit status."""

import contextlib
import json
import signal
import tempfile
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path

from kvconform.cases import files
from kvconform.cli import rule_text, schemas
from kvconform.cli.init import write_settings
from kvconform.config import plugins
from kvconform.config import settings as settings_module
from kvconform.config.settings import Settings
from kvconform.config.trust import replay_settings
from kvconform.core.errors import UsageError
from kvconform.core.validation import is_version
from kvconform.process.supervisor import Supervisor
from kvconform.report import folder
from kvconform.report.progress import Console
from kvconform.report.summary import Kind
from kvconform.report.text import (
    EVERY_FINDING,
    NEW_FAILURES,
    describe_finding,
    last_line,
    summarise,
)
from kvconform.results.report import EXIT_STATUS, Report, by_cause
from kvconform.runner.doctor import examine
from kvconform.runner.matrix import Matrix, parse_releases
from kvconform.runner.session import Session, regression_cases
from kvconform.verdict import baseline as baselines


def _settings(arguments: Namespace) -> tuple[Settings, Settings]:
    return settings_module.from_file(Path.cwd()), settings_module.from_flags(vars(arguments))


def _merged_settings(arguments: Namespace) -> Settings:
    from_file, flags = _settings(arguments)
    return from_file.overridden_by(flags)


@contextlib.contextmanager
def _supervising(report: Report) -> Iterator[Supervisor]:
    """Gives a supervisor. Ctrl-C or SIGTERM ends the work, and the report is still written."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(Supervisor()) as supervisor:
        try:
            yield supervisor
        except KeyboardInterrupt:
            report.mark_inconclusive("the run was interrupted")


def _conclude(
    report: Report, out: Path, console: Console, in_full: Collection[Kind] = NEW_FAILURES
) -> int:
    console.say(f"\n{summarise(report, console.verbose, in_full)}")
    console.say(last_line(report, folder.write(report, out)))
    return EXIT_STATUS[report.verdict]


def _run(arguments: Namespace, console: Console) -> Report:
    folder.begin(settings_module.output_folder(Path.cwd(), arguments.out))
    settings = _merged_settings(arguments)
    cases, known_failures = regression_cases(settings), baselines.read(settings)
    report = Report()
    with _supervising(report) as supervisor:
        if arguments.n and arguments.n > 1:
            from kvconform.cli import parallel  # only this needs pytest

            return parallel.run(vars(arguments), settings, arguments.n, console)
        session = Session(settings, supervisor, console.show_finding, known_failures)
        session.on_progress = console.show_progress
        try:
            title = f"{session.title}; {', '.join(session.suites)}"
            console.introduce(title, settings.seed, session.subject.loaded)
            session.run_all(cases)
        finally:
            report.absorb(session.report)
    return report


def take_back_the_verdict(command: str, out: str | None) -> None:
    """Withdraws the last run's verdict, after a command line has been refused."""
    with contextlib.suppress(UsageError):
        take_back = folder.take_back_the_matrix if command == "matrix" else folder.take_back
        take_back(settings_module.output_folder(Path.cwd(), out))


def run(arguments: Namespace, console: Console) -> int:
    return _conclude(_run(arguments, console), _merged_settings(arguments).out, console)


def merge(arguments: Namespace, console: Console) -> int:
    out = settings_module.output_folder(Path.cwd(), arguments.out)
    sources = {path.resolve() for path in arguments.folder}
    if sources.isdisjoint({out.resolve(), out.resolve() / "report.json"}):
        folder.take_back(out)
    out = _merged_settings(arguments).out
    return _conclude(folder.merge(arguments.folder, out), out, console)


def schema(arguments: Namespace, console: Console) -> int:
    print(json.dumps(schemas.of(arguments.file), indent=2))
    return 0


def baseline(arguments: Namespace, console: Console) -> int:
    """Updates the baseline from the last report, or from a new run if the options ask for one."""
    settings, flags = _merged_settings(arguments), _settings(arguments)[1]
    path = settings.out / "report.json"
    if path.exists() and flags.model_fields_set <= {"out", "cases", "baseline"}:
        console.say(f"from the last run's {path}")
        report = Report.read(path)
    else:
        _conclude(report := _run(arguments, console), settings.out, console)
    if report.verdict == "inconclusive":
        console.say("The run was inconclusive, so the baseline is left as it is.")
        return EXIT_STATUS["inconclusive"]
    change = baselines.update(settings, report, arguments.link)
    for verb, entries in (("added", change.added), ("dropped", change.dropped)):
        for entry in entries:
            console.say(f"{verb}: {entry.rule} at {entry.where}, {entry.case}")
    console.say(f"{settings.baseline}: {len(change.added)} added, {len(change.dropped)} dropped")
    return 0


def doctor(arguments: Namespace, console: Console) -> int:
    settings, report = _merged_settings(arguments), Report()
    regression_cases(settings)
    baselines.read(settings)
    with _supervising(report) as supervisor:
        return examine(Session(settings, supervisor), console.say)
    return EXIT_STATUS["inconclusive"]


def fetch(arguments: Namespace, console: Console) -> int:
    settings = _merged_settings(arguments)
    releases = [settings.vllm]
    releases += [settings.against] if settings.against and is_version(settings.against) else []
    name = "vllm" if settings.family == "reference" else settings.subject_name
    paths = [
        path for release in releases for path in plugins.import_paths(name, release, settings.stack)
    ]
    if not paths:
        raise UsageError("there is nothing to fetch; name a release with --vllm")
    for path in dict.fromkeys(paths):
        console.say(f"ready: {path}")
    return 0


def init(arguments: Namespace, console: Console) -> int:
    flags = settings_module.from_flags(vars(arguments))
    path = write_settings(Path.cwd(), flags, arguments.force)
    console.say(f"Wrote {path.name}. Next: `kvconform doctor`, then `kvconform run`.")
    return 0


def matrix(arguments: Namespace, console: Console) -> int:
    folder.take_back_the_matrix(settings_module.output_folder(Path.cwd(), arguments.out))
    wanted, arguments.vllm = arguments.vllm, None
    settings = _merged_settings(arguments)
    releases = parse_releases(wanted)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder.make(settings.out, parts=())
    table = Matrix.fill(settings, releases, console.say)
    console.say(f"\n{table}\nreport: {table.write(settings.out)}")
    return table.exit_status


def replay(arguments: Namespace, console: Console) -> int:
    folder.begin(settings_module.output_folder(Path.cwd(), arguments.out))
    from_file, flags = _settings(arguments)
    cases = {path: files.load(path) for path in arguments.case}
    plans = {path: replay_settings(path, case, from_file, flags) for path, case in cases.items()}
    report = Report()
    with _supervising(report) as supervisor:
        for path, settings in plans.items():
            settings = settings.model_copy(update={"against": flags.against})
            session = Session(settings, supervisor, debug=arguments.pdb)
            console.say(f"{path}: {session.title}")
            session.run_case(path, cases[path], optional=False, reduce=arguments.reduce)
            report.absorb(session.report)
            report.stats.examples += 1
    return _conclude(report, from_file.overridden_by(flags).out, console, EVERY_FINDING)


def demo(arguments: Namespace, console: Console) -> int:
    """Replay each original bug's case on the faulty variant that has it, and on the reference."""
    settings, report, missed = settings_module.from_flags(vars(arguments)), Report(), []
    with _supervising(report) as supervisor, tempfile.TemporaryDirectory() as scratch:
        correct = Session(Settings(out=Path(scratch)), supervisor)
        for path, case in files.load_folder(files.BUNDLED / "founding").items():
            [failure] = [f for f in case.known_failures if f.subject.startswith("reference:")]
            print(f"\n== {case.title}" + (f"\n   {case.source}" if case.source else ""))
            session = Session(settings.overridden_by(Settings(subject=failure.subject)), supervisor)
            session.run_case(path, case, optional=False)
            for finding in by_cause(session.report.findings):
                print(f"\n{describe_finding(finding)}")
            verdict = correct.run_case(path, case, optional=False).verdict
            print(f"  the same case on the reference: {verdict}")
            if verdict != "pass" or failure.rule not in [f.rule for f in session.report.findings]:
                missed.append(path.stem)
    if missed or report.inconclusive:
        print(f"\nThe demo did not go as it should: {'; '.join(missed + report.inconclusive)}")
        return EXIT_STATUS["inconclusive"]
    print("\nEach fault was caught by its rule, and the reference passed each case.")
    return 0


def rules(arguments: Namespace, console: Console) -> int:
    console.say(rule_text.explanation(arguments.name) if arguments.name else rule_text.listing())
    return 0


def promote(arguments: Namespace, console: Console) -> int:
    for path in arguments.case:
        target = files.keep(path, _merged_settings(arguments).cases)
        console.say(f"{target} now runs with `kvconform run` and `pytest --kvconform`.")
    return 0
