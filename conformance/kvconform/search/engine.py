"""What the machine and the fuzzer have in common."""

from collections.abc import Callable
from typing import Any, Protocol

from kvconform.cases.format import Case
from kvconform.harness.interpreter import Example, Interpreter, Outcome
from kvconform.search.generators.generator import Generator
from kvconform.search.generators.lifecycle import LifecycleGenerator
from kvconform.search.generators.queue import QueueGenerator
from kvconform.search.generators.ring import RingGenerator
from kvconform.search.generators.stores import StoresGenerator

GENERATORS: dict[str, type[Generator[Any]]] = {
    generator.suite: generator
    for generator in (LifecycleGenerator, StoresGenerator, QueueGenerator, RingGenerator)
}


class SearchEngine(Protocol):
    def run(self, take: Callable[[Outcome], bool]) -> None:
        """Run examples while `take`, given each, returns True. Another call goes on from there."""


def start_example(
    interpreter: Interpreter, generator: Generator[Any], setup: dict[str, Any] | None = None
) -> Example:
    case = Case.model_construct(
        format=1,
        suite=generator.suite,
        setup=setup or generator.whole_setup(),
        actions=(),
        schedule=generator.schedule(),
        prompt_salt=interpreter.salts.draw() if interpreter.subject.keeps_state else None,
    )
    example = interpreter.start(case)
    if example.driver:
        generator.driver = example.driver
        for action in generator.opening():
            example.apply(action)
    return example
