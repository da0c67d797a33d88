"""Gathers the constants that a search draws sizes and durations from."""

from collections.abc import Mapping
from typing import Any

from kvconform.cases.format import Case
from kvconform.coverage import constants, probes
from kvconform.coverage.aim import Aim
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.probing import asked_twice


def _modules_that_run(interpreter: Interpreter, case: Case) -> list[probes.Measured]:
    """Other connectors' modules are loaded too, and earlier jobs may have run them."""
    with probes.watching(
        lambda path, module: range(len(module.probes) * module.is_whole)
    ) as reached:
        interpreter.run_once(case, audit=False)
    return [probes.measured[path] for path in {path for path, _ in reached}]


def constants_of(
    interpreter: Interpreter, aim: Aim, config: Mapping[str, Any] | None
) -> constants.Constants:
    subject, aimed, others = interpreter.subject, set[int](), constants.in_text(repr(config))
    if subject.engine and probes.measured:
        for module in _modules_that_run(interpreter, asked_twice(subject)):
            others |= constants.in_source(module.text)
    for path, module in probes.measured.items():
        if lines := aim.lines(path, module.text):
            aimed |= constants.in_source(module.text, lines)
    return constants.Constants(sorted(aimed), sorted(others))
