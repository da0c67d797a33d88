"""The command line."""

import argparse
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from kvconform.core.errors import UsageError
from kvconform.core.flags import FLAGS, SUBJECT_HELP

_MAX_WORKERS = 256
_INIT_FLAGS = ("kv-transfer-config", "serve", "vllm")
_WRITE_A_VERDICT = ("run", "replay", "merge", "matrix")
_FETCH_FLAGS = (*_INIT_FLAGS, "against")
_REPLAY_FLAGS = (*_INIT_FLAGS, "device", "worker", "out", "strict", "watchdog")


def _workers(text: str) -> int:
    if text == "auto":
        return len(os.sched_getaffinity(0))
    if not (text.isdecimal() and int(text) <= _MAX_WORKERS):
        raise argparse.ArgumentTypeError(f"expected auto, or a number up to {_MAX_WORKERS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvconform",
        description="Finds order-dependent bugs in vLLM's KV cache and weight offloading.",
        epilog="Exit status: 0 pass, 1 findings, 2 wrong usage, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=version("kvconform"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, flags: Iterable[str] = ()) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag in flags:
            names = ["-x"] * (flag == "exitfirst") + [f"--{flag}"]
            subparser.add_argument(*names, default=None, **FLAGS[flag])
        return subparser

    run = command("run", "replay the regression cases, then search for new failures", FLAGS)
    replay = command("replay", "run saved cases", (*_REPLAY_FLAGS, "against"))
    replay.add_argument("case", nargs="+", type=Path, metavar="CASE")
    replay.add_argument("--subject", help="default: the one that the case remembers")
    replay.add_argument("--pdb", action="store_true", help="debug where a rule breaks")
    replay.add_argument("--reduce", action="store_true", help="shrink the case while it fails")
    init = command("init", "write a kvconform.toml for your connector", _INIT_FLAGS)
    init.add_argument("--force", action="store_true", help="replace an existing file")
    doctor = command("doctor", "check that the connector loads, stores and hits", _REPLAY_FLAGS)
    baseline = command("baseline", "accept the last run's failures as known", FLAGS)
    baseline.add_argument("--link", metavar="URL", help="where the new entries are tracked")
    matrix = command("matrix", "run on several releases, such as --vllm 0.28..0.36", FLAGS)
    fetch = command("fetch", "download what a run needs, for later ones offline", _FETCH_FLAGS)
    for subparser in (run, init, doctor, baseline, matrix, fetch):
        subparser.add_argument("subject", nargs="?", metavar="SUBJECT", help=SUBJECT_HELP)
    for subparser in (run, baseline):
        subparser.add_argument(
            "-n", type=_workers, metavar="N", help="search on N workers at once, or on `auto`"
        )
    merge = command("merge", "join the reports of a run's shards", ["out"])
    merge.add_argument("folder", nargs="+", type=Path, metavar="DIR", help="a shard's --out")
    schema = command("schema", "print a JSON Schema for editors")
    schema.add_argument("file", nargs="?", default="case", choices=("case", "settings", "baseline"))
    command("demo", "catch five of vLLM's past bugs in a small engine; needs no vLLM", ["out"])
    rules = command("rules", "list the rules, or explain one")
    rules.add_argument("name", nargs="?", metavar="NAME")
    for subparser in (run, replay, baseline, merge):
        subparser.add_argument(
            "-v", "--verbose", action="store_true", help="print every finding and gap in full"
        )
    promote = command("promote", "keep found cases as regression tests", ["cases"])
    promote.add_argument("case", nargs="+", type=Path, metavar="CASE")
    return parser


def _with_serve_flags(argv: Sequence[str]) -> list[str]:
    """Each `vllm serve` command that follows a `--` becomes a `--serve`."""
    own, *commands = (list(words) for is_it, words in groupby(argv, "--".__eq__) if not is_it)
    if not any(re.search(r"vllm( serve|\.entrypoints)", " ".join(words)) for words in commands):
        return list(argv)
    return [*own, *(f"--serve={_as_a_script(words)}" for words in commands)]


def _as_a_script(words: list[str]) -> str:
    """Joins the words into shell text. A single word is a whole command in quotes. Of an
    assignment, only the value is quoted."""
    parts = (re.match(r"(\w+=)?(.*)", word, re.DOTALL).groups("") for word in words)  # type: ignore[union-attr]
    return words[0] if len(words) == 1 else " ".join(a + shlex.quote(b) for a, b in parts)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    try:
        parser = _parser()
        arguments, unknown = parser.parse_known_args(_with_serve_flags(argv) if argv[1:] else argv)
        if unknown:
            hint = "\nFlags of `vllm serve` go in its command: ... -- vllm serve MODEL FLAGS"
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return arguments
    except SystemExit as refusal:
        if refusal.code and argv and argv[0] in _WRITE_A_VERDICT:
            from kvconform.cli import commands

            lenient = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            lenient.add_argument("--out", nargs="?")
            commands.take_back_the_verdict(argv[0], lenient.parse_known_args(argv)[0].out)
        raise


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Only now, so that --help answers at once.
    from platformdirs import user_cache_path

    from kvconform.cli import commands
    from kvconform.report.progress import Console
    from kvconform.report.text import printable
    from kvconform.results.report import EXIT_STATUS

    # Or Hypothesis would leave a folder of caches wherever a search is run.
    caches = user_cache_path("kvconform") / "hypothesis"
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(caches))
    try:
        console = Console(verbose=getattr(arguments, "verbose", False))
        status: int = getattr(commands, arguments.command)(arguments, console)
    except UsageError as error:
        print(printable(f"kvconform: {error}"), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:  # Python's own status for it would be 1, which says that there are findings
        traceback.print_exc()
        print("kvconform: stopped by the error above, with no verdict", file=sys.stderr)
        return EXIT_STATUS["inconclusive"]
    return status
