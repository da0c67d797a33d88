"""The child's half of a machine: runs one example, by the commands that the parent sends."""

import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from kvconform.cases.actions import SUITES
from kvconform.core.errors import clipped
from kvconform.harness.example import Example
from kvconform.harness.outcome import Outcome
from kvconform.results.messages import Command, View
from kvconform.rules.checker import Violation
from kvconform.search.generators.generator import Generator

AskMachine = Callable[[View], Command]


def relay(
    example: Example, generator: Generator[Any], ask: AskMachine, ends: Callable[[Violation], bool]
) -> Outcome | None:
    """Until the machine is done, the example is decided, or a warning `ends` it."""
    if example.driver is None:
        return example.finish()
    generator.attach(example)
    actions, offered, roles = SUITES[generator.suite].actions, generator.offered, generator.roles
    answer: dict[str, Any] = {}
    while True:
        state = example.state()
        if example.decided or any(map(ends, example.violations)):
            return example.finish()
        command, answer = (
            ask(
                View(
                    actions=offered,
                    roles=list(roles),
                    events=list(example.events.take()),
                    **state,
                    **answer,
                )
            ),
            {},
        )
        if command.action:
            name, arguments = command.action
            example.apply(actions[name](**arguments))
        elif command.call:
            answer = _call(example, *command.call)
        elif command.abandon and not example.violations:
            example.abandon()
            return None
        else:
            return example.finish()


def _call(example: Example, function: str, arguments: list[Any]) -> dict[str, Any]:
    """It is no part of the case, so what it raises is for the machine, and never a finding."""
    try:
        with example.bench.device.running():
            return {"returned": to_jsonable_python(pkgutil.resolve_name(function)(*arguments))}
    except Exception as error:
        return {"raised": clipped("".join(traceback.format_exception(error, limit=-4)), 5000)}
