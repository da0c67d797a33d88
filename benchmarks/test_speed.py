"""Speed, memory and scaling: `pytest benchmarks [--beside COMMIT]`. Nothing here asserts a time."""

import statistics

import pytest

from conftest import OFFLOADING, ORIGINAL_BUGS
from kvconform.cases import files

SEEDS = 10


def test_steps_per_second(measure, kvconform):
    measure(kvconform.call, *OFFLOADING, "steps_per_second", 60)


def test_memory_with_ten_times_the_examples(measure, kvconform):
    measure(kvconform.call, *OFFLOADING, "memory_growth", 60)


def test_time_with_ten_times_the_actions(measure, kvconform):
    measure(kvconform.call, *OFFLOADING, "time_growth", 20)


@pytest.mark.parametrize("rule", ORIGINAL_BUGS)
def test_time_to_an_original_bug(measure, kvconform, rule):
    _, name, release, stem = ORIGINAL_BUGS[rule]
    measure(
        kvconform.call, f"vllm:{name}", release, "time_to_a_bug", [rule, f"founding/{stem}", SEEDS]
    )


def test_share_of_reducing_on_a_release_with_many_bugs(measure, kvconform):
    """All that is neither start-up nor search, so also testing known bugs, blame and timelines."""
    run = ("run", OFFLOADING[0], "--vllm=0.27.1", "--no-cases", "--seed=0")

    def figures():
        start_up = min(kvconform.timed(*run, "--seconds=0.001")[0] for _ in range(2))
        seconds = kvconform.timed(*run, "--seconds=60")[0]
        return {"seconds": seconds, "share": (seconds - start_up - 60) / seconds}

    measure(figures)


def test_replay_of_one_case(measure, kvconform):
    case = files.BUNDLED / "founding" / "abort-mid-load-released-twice.yaml"
    replay = ("replay", case, "--subject", OFFLOADING[0], "--vllm", OFFLOADING[1])
    times = (kvconform.timed(*replay)[1] for _ in range(5))
    measure(lambda: {"median CPU seconds": statistics.median(times)})


def test_examples_on_two_workers(measure, kvconform):
    def examples(*options):
        search = ("--vllm", OFFLOADING[1], "--no-cases", "--seed=0", "--seconds=40")
        kvconform.timed("run", OFFLOADING[0], *search, *options)
        return kvconform.report["stats"]["examples"]

    def figures():
        one, two = examples(), examples("-n", "2")
        return {"examples": one, "with -n 2": two, "ratio": two / one}

    measure(figures)


@pytest.mark.parametrize("command", ["--help", "run vllm:OffloadingConnector --vllm 0.36.0"])
def test_seconds_from_start_to_end(measure, kvconform, command):
    measure(lambda: {"seconds": kvconform.timed(*command.split())[0]})
