"""Speed, memory and scaling: `pytest benchmarks`. Nothing here asserts a time."""

import json
import statistics
import subprocess
import sys
import time

import pytest

from kvconform.cases import files
from kvconform.signature import Signature

OFFLOADING = {"subject": "vllm:OffloadingConnector", "vllm": "0.35.0"}
SEEDS = 10
FOUNDING_BUGS = {
    "distinct-event-per-store": ("SimpleCPUOffloadConnector", "0.35.0", "founding/shared-compute"),
    "slot-ownership": ("prefetch", "0.29.0", "founding/ring-wraps"),
    "stores-are-reachable": ("OffloadingConnector", "0.29.0", "founding/frontier-taken"),
    "one-release-per-request": ("MooncakeStoreConnector", "0.21.0", "founding/abort-mid-load"),
    "no-crash-on-legal-input": ("MooncakeStoreConnector", "0.29.0", "founding/save-without"),
}


def kvconform(folder, *arguments):
    """The seconds that the command takes."""
    began = time.monotonic()
    command = [sys.executable, "-m", "kvconform", *arguments]
    status = subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode
    assert status in (0, 1)
    return time.monotonic() - began


def test_steps_per_second(measure, session):
    measure(session(**OFFLOADING).call, "in_child:steps_per_second", 80)


def test_memory_with_ten_times_the_examples(measure, session):
    measure(session(**OFFLOADING).call, "in_child:memory_growth", 60)


def test_time_with_ten_times_the_actions(measure, session):
    measure(session(**OFFLOADING).call, "in_child:time_growth", 20)


@pytest.mark.parametrize("rule", FOUNDING_BUGS)
def test_time_to_a_founding_bug(measure, session, rule):
    """The default search over all suites, which passes over what it finds elsewhere."""
    name, release, stem = FOUNDING_BUGS[rule]
    subject = {"subject": f"vllm:{name}", "vllm": release}
    [path], replay = files.BUNDLED.glob(f"{stem}*"), session(**subject)
    replay.run_case(path, files.load(path), optional=False)
    place = next(f.signature.place for f in replay.report.findings if f.rule == rule)
    goal = Signature(place=place, needs=(), features=())

    def search(seed):
        run = session(**subject, seed=seed, seconds=60)
        suites, began = run.suites, time.monotonic()
        run.search(*suites, goals=[goal])
        reducing = time.monotonic() - began - run.searched_seconds  # with blame and timeline
        return run.report.findings and (run.report.stats.search_cpu_s, reducing)

    def figures():
        searched, reduced = zip(*filter(None, map(search, range(SEEDS))), strict=True)
        return {
            f"seeds of {SEEDS} that find it": len(searched),
            "median CPU seconds": statistics.median(searched),
            "most CPU seconds": max(searched),
            "median seconds to reduce": statistics.median(reduced),
            "most seconds to reduce": max(reduced),
        }

    measure(figures)


def test_examples_on_two_workers(measure, tmp_path):
    def examples(*options):
        search = ("--vllm", "0.35.0", "--no-cases", "--seed", "0", "--seconds", "40")
        kvconform(tmp_path, "run", OFFLOADING["subject"], *search, *options)
        stats = json.loads((tmp_path / "kvconform-out" / "report.json").read_text())["stats"]
        return stats["examples"]

    def figures():
        one, two = examples(), examples("-n", "2")
        return {"examples": one, "with -n 2": two, "ratio": two / one}

    measure(figures)


@pytest.mark.parametrize(
    "command",
    ["--help", "run --seconds 15", "run vllm:OffloadingConnector --vllm 0.35.0"],
)
def test_seconds_from_start_to_end(measure, tmp_path, command):
    measure(lambda: {"seconds": kvconform(tmp_path, *command.split())})
