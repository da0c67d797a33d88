"""The share of machine-made faults in vLLM's offloading code that a plain search catches.

    python benchmarks/mutants.py [--count 60] [--seconds 60] [--seed 0] [--only RE]

Mutants are drawn until `--count` of them have changed what the connector does in some example.
Each of those gets `kvconform run --no-cases -n 2 --against 0.36.0`, and is caught if that fails.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session
from kvconform_adapters.vllm.releases import import_paths
from mutations import Mutant, mutants_of

RELEASE = "0.36.0"
_CONNECTORS = "vllm/distributed/kv_transfer/kv_connector/v1"
FILES = {
    "vllm:OffloadingConnector": (
        f"{_CONNECTORS}/offloading_connector.py",
        *(f"{_CONNECTORS}/offloading/{name}.py" for name in ("scheduler", "state", "worker")),
        *(f"vllm/v1/kv_offload/cpu/{n}.py" for n in ("manager", "worker", "policies/lru")),
    ),
    "vllm:SimpleCPUOffloadConnector": tuple(
        f"vllm/v1/simple_kv_offload/{name}.py" for name in ("manager", "worker", "copy_backend")
    ),
}


def _verdict(subject: str, tree: Path, seconds: int) -> str:
    """The rule of the first new failure, at which the run is stopped."""
    command = [sys.executable, "-u", "-m", "kvconform", "run", subject, "--no-cases", "--seed=0"]
    command += ["--vllm", tree, "--against", RELEASE, "-n", "2"]
    command += [f"--seconds={seconds}", "--out", tree / "out"]
    with subprocess.Popen(command, cwd=tree.parent, stdout=subprocess.PIPE, text=True) as run:
        failure = next((line for line in run.stdout if line.startswith(("found ", "FAIL:"))), None)
        if failure:
            run.terminate()
        run.communicate()
    if failure:
        return f"caught by {failure.split()[1] if failure.startswith('found') else 'the summary'}"
    return "survived" if run.returncode == 0 else f"survived, with exit status {run.returncode}"


def _tried(mutant: Mutant, subject: str, tree: Path, seconds: int) -> str:
    file = tree / mutant.path
    original, began = file.read_text(), time.monotonic()
    file.write_text(mutant.applied_to(original))
    try:
        return f"{_verdict(subject, tree, seconds)} ({time.monotonic() - began:.0f} s)"
    finally:
        file.write_text(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for `file:line kind`")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])
    root = import_paths(RELEASE)[0]
    drawn = [
        (subject, mutant)
        for subject, paths in FILES.items()
        for path in paths
        for mutant in mutants_of(path, (root / path).read_text())
        if re.search(arguments.only, f"{path}:{mutant.span[0]} {mutant.kind}")
    ]
    random.Random(arguments.seed).shuffle(drawn)
    results = Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Supervisor()) as supervisor:
        tree = shutil.copytree(root, Path(folder, "mutated"))
        for subject, mutant in drawn:
            settings = Settings(subject=subject, vllm=RELEASE, worker="fast", out=Path(folder))
            result = Session(settings, supervisor).call(
                "behaviour:of_a_mutant", [str(root), mutant]
            )
            if result == "differs":
                result = _tried(mutant, subject, tree, arguments.seconds)
            results[re.match("caught|survived|.*", result)[0]] += 1
            place = f"{mutant.path.split('/v1/')[-1]}:{mutant.span[0]} {mutant.function}"
            print(f"| {place} | {mutant.kind} | {result} |", flush=True)
            if results["caught"] + results["survived"] == arguments.count:
                break
    print(f"Of {len(drawn)} possible mutants: {dict(results)}")


if __name__ == "__main__":
    main()
