"""What kvconform says of a vLLM in which only names, signatures and places have changed.

    python benchmarks/refactors.py [--count 60] [--seed 0] [--shard I/N]

Refactorings are drawn from all of vLLM's code that a run executes, the four kinds in turn. Each
gets the same seeded run as the unedited release. It is green if the two reports agree, down to
the number of steps and copies. Any other difference that the run does not name is a silent loss.
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import tomlkit

from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session
from kvconform_adapters.vllm.releases import NEWEST_TESTED, import_paths
from refactorings import Refactoring, Sources, read_sources, refactorings_of

CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "MooncakeStoreConnector")
_EXAMPLES_TO_TRACE, _EXAMPLES_IN_A_RUN = 30, 16


def _names_outside_vllm() -> set[str]:
    """Every name that a loaded library defines or uses. kvconform's own do not count."""
    names = set()
    for thing in gc.get_objects():
        if not issubclass(type(thing), types.FunctionType | type):
            continue
        if not str(getattr(thing, "__module__", "")).startswith(("vllm", "kvconform")):
            code = getattr(thing, "__code__", None) if not isinstance(thing, type) else None
            names.update([thing.__name__, *vars(thing)])
            names.update((*code.co_names, *code.co_varnames) if code else ())
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm"):
            names.update(name.split("."))
        elif not name.startswith("kvconform"):
            names.update(getattr(module, "__dict__", ()))
    return {name for name in names if isinstance(name, str)}


def executed(interpreter, root):
    """In the child: the functions that examples enter, by file, and the names that must stay."""
    from kvconform.search.fuzzer import Fuzzer

    entered, counter = set(), itertools.count(1)

    def note(frame, event, argument):
        entered.add(frame.f_code)

    threading.setprofile(note)
    sys.setprofile(note)
    Fuzzer(interpreter, "lifecycle", 0).run(lambda outcome: next(counter) < _EXAMPLES_TO_TRACE)
    sys.setprofile(None)
    threading.setprofile(None)
    functions = defaultdict(list)
    for code in entered:
        if code.co_filename.startswith(root) and code.co_name != "<module>":
            functions[os.path.relpath(code.co_filename, root)].append(code.co_qualname)
    gc.unfreeze()
    return functions, sorted(_names_outside_vllm())


def _drawn(root: Path, sources: Sources, seed: int) -> Iterator[tuple[str, Refactoring]]:
    """Each comes with one of the connectors whose runs execute what it changes."""
    pool = defaultdict(lambda: defaultdict(dict))
    with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
        for connector in CONNECTORS:
            settings = Settings(subject=f"vllm:{connector}", vllm=NEWEST_TESTED, out=Path(out))
            functions, foreign = Session(settings, supervisor).call("refactors:executed", str(root))
            staying = {*foreign, *CONNECTORS}  # a user's config names the connector
            for path, names in functions.items():
                for each in refactorings_of(path, sources[path], set(names), staying):
                    pool[each.kind][each.target][connector] = each
    print("To draw from:", {kind: len(targets) for kind, targets in sorted(pool.items())})
    for kind in itertools.cycle(sorted(pool)):
        chance = random.Random(f"{seed} {kind} {len(pool[kind])}")
        while pool[kind]:
            choices = pool[kind].pop(chance.choice(sorted(pool[kind])))
            connector = chance.choice(sorted(choices))
            if choices[connector].apply(sources):
                yield connector, choices[connector]
                break
        if not any(pool.values()):
            return


def _write(tree: Path, files: dict[str, str | None]) -> None:
    for path, text in files.items():
        if text is None:
            (tree / path).unlink()
        else:
            (tree / path).write_text(text)


def _run(connector: str, tree: Path, renamed: dict[str, str]) -> dict:
    """What a refactoring must leave as it is, of the report. Lines and names may change."""
    settings = {"format": 1, "examples": _EXAMPLES_IN_A_RUN, "no_cases": True, "renamed": renamed}
    (tree.parent / "kvconform.toml").write_text(tomlkit.dumps(settings))
    shutil.rmtree(out := tree.parent / "kvconform-out", ignore_errors=True)
    command = [sys.executable, "-m", "kvconform", "run", f"vllm:{connector}", "--vllm", tree]
    subprocess.run(command, cwd=tree.parent, capture_output=True, check=False)
    report = json.loads((out / "report.json").read_text())
    return {
        "inconclusive": report["inconclusive"],
        "broken": {rule for rule, state in report["rules"].items() if state == "broken"},
        "findings": {f["rule"] for f in report["findings"] if not f["warning"]},
        "work": [report["stats"][key] for key in ("examples", "steps", "loads", "stores")],
        "real steps": report["stats"]["real_worker_steps"],
        **{key: report[key] for key in ("suites", "rules", "reach")},
    }


def _result(edited: dict, unedited: dict) -> str:
    if new := [rule for key in ("findings", "broken") for rule in edited[key] - unedited[key]]:
        return f"FINDING: {new[0]}"
    if edited["inconclusive"]:
        return f"named loss: {edited['inconclusive'][0].splitlines()[0]}"
    differing = [key for key in unedited if edited[key] != unedited[key]]
    return f"SILENT LOSS: {', '.join(differing)}" if differing else "green"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60, help="in all shards together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])
    root, (index, shards) = import_paths(NEWEST_TESTED)[0], Settings(shard=arguments.shard).shard
    sources, results = read_sources(root), Counter()
    drawn = itertools.islice(_drawn(root, sources, arguments.seed), arguments.count)
    with tempfile.TemporaryDirectory() as folder:
        tree = shutil.copytree(root, Path(folder, "refactored"))
        unedited = {connector: _run(connector, tree, {}) for connector in CONNECTORS}
        for connector, refactoring in list(drawn)[index - 1 :: shards]:
            _write(tree, changed := refactoring.apply(sources))
            result = _result(_run(connector, tree, {}), unedited[connector])
            results[result.partition(":")[0]] += 1
            if result.startswith("named loss") and refactoring.renamed:
                mended = _result(_run(connector, tree, refactoring.renamed), unedited[connector])
                result += f"; with [renamed], {mended}"
            _write(tree, {path: sources.get(path) for path in changed})
            row = refactoring.kind, refactoring.target, connector, result
            print(f"| {' | '.join(row)} |", flush=True)
    print(dict(results))


if __name__ == "__main__":
    main()
