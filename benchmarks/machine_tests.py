"""What `test_machines.py` gives to a plain pytest. The environment says which bug is wanted.

These releases have other bugs too, and Hypothesis stops at the first. So each other one goes into
the baseline, as a user would put it, and the machine runs again with the same seed.
"""

import json
import os
from pathlib import Path

import hypothesis

from kvconform import stateful
from kvconform.cases import files
from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.results.report import Report
from kvconform.runner.session import Session
from kvconform.verdict import baseline

MACHINE, SUBJECT, RELEASE, RULE, STEM, SEEDS = json.loads(os.environ["BUG"])
MAX_EXAMPLES = 500
MAX_OTHER_BUGS = 40


def place_of_the_bug():
    [path] = files.BUNDLED.glob(f"{STEM}*")
    session = Session(Settings(subject=SUBJECT, vllm=RELEASE), supervisor := Supervisor())
    session.run_case(path, files.load(path), optional=False)
    supervisor.close()
    return next(f.signature.place for f in session.report.findings if f.rule == RULE)


def run_machine(seed):
    started = []

    @hypothesis.seed(seed)
    class Machine(getattr(stateful, MACHINE)):
        subject, vllm = SUBJECT, RELEASE

        def teardown(self):
            started.append(True)
            super().teardown()

    Machine.TestCase.settings = hypothesis.settings(
        Machine.TestCase.settings, max_examples=MAX_EXAMPLES, phases=["generate"], database=None
    )
    findings = []
    try:
        Machine.TestCase().runTest()
    except* stateful.CheckFailed as failures:
        findings = [failure.finding for failure in failures.exceptions]
    return findings, len(started)


def test_each_seed_finds_the_bug():
    place, examples, others = place_of_the_bug(), [], 0
    for seed in range(SEEDS):
        while others < MAX_OTHER_BUGS:
            findings, count = run_machine(seed)
            if place in [finding.signature.place for finding in findings]:
                examples.append(count)
            elif findings:
                report = Report(subject=SUBJECT, vllm=RELEASE, findings=findings)
                others += len(baseline.update(Settings(), report, None).added) or MAX_OTHER_BUGS
                continue
            break
    figures = {
        "seeds that found it": len(examples),
        "most examples": max(examples, default=0),
        "other failures in the baseline": others,
    }
    Path("figures.json").write_text(json.dumps(figures))
