"""What the Hypothesis machines find, and how fast they are beside the fuzzer."""

import json
import re
import shutil

import pytest

from conftest import HERE, OFFLOADING, ORIGINAL_BUGS

SEEDS = 5
PLAIN_TEST = """
import hypothesis
from kvconform.stateful import LifecycleMachine

TestPlain = hypothesis.seed(0)(LifecycleMachine).TestCase
TestPlain.settings = hypothesis.settings(TestPlain.settings, max_examples={}, database=None)
"""


@pytest.mark.parametrize("rule", ORIGINAL_BUGS)
def test_plain_pytest_finds_an_original_bug(measure, kvconform, monkeypatch, rule):
    machine, name, release, stem = ORIGINAL_BUGS[rule]
    bug = [f"{machine}Machine", f"vllm:{name}", release, rule, f"founding/{stem}", SEEDS]
    monkeypatch.setenv("BUG", json.dumps(bug))
    shutil.copy(HERE / "machine_tests.py", kvconform.folder / "test_bug.py")

    def figures():
        kvconform.timed(program="pytest")
        return json.loads((kvconform.folder / "figures.json").read_text())

    measure(figures)


def steps_per_cpu_second(kvconform, method, *subject):
    """Of parent and child together."""
    search = ("--suite=lifecycle", "--no-cases", "--seed=0", "--seconds=20", f"--search={method}")
    kvconform.timed("run", *subject, *search)
    stats = kvconform.report["stats"]
    return stats["steps"] / stats["search_cpu_s"]


def beside_the_fuzzer(machine, fuzzer):
    return {"machine": machine, "fuzzer": fuzzer, "ratio": machine / fuzzer}


def test_steps_per_cpu_second_on_vllm(measure, kvconform):
    subject = (OFFLOADING[0], "--vllm", OFFLOADING[1])
    rates = (steps_per_cpu_second(kvconform, method, *subject) for method in ("machine", "walker"))
    measure(lambda: beside_the_fuzzer(*rates))


def test_steps_per_cpu_second_under_plain_pytest_on_the_reference(measure, kvconform):
    """Its steps are the cheapest, so Hypothesis weighs most. Start-up is taken off."""

    def run(examples):
        (kvconform.folder / "test_plain.py").write_text(PLAIN_TEST.format(examples))
        seconds = kvconform.timed(
            "-rP", "--junitxml=out.xml", "-ojunit_logging=all", program="pytest"
        )
        steps = re.search(r"(\d+) steps", (kvconform.folder / "out.xml").read_text())
        return int(steps[1]), seconds[1]

    def figures():
        (few, start_up), (many, seconds) = run(20), run(320)
        machine = (many - few) / (seconds - start_up)
        return beside_the_fuzzer(machine, steps_per_cpu_second(kvconform, "walker"))

    measure(figures)
