"""Each suite's set-ups and actions, drawn from a random source."""

from typing import Any

from kvconform.search.generators.generator import Generator
from kvconform.search.generators.queue import QueueGenerator
from kvconform.search.generators.ring import RingGenerator
from kvconform.search.generators.scenario import LifecycleGenerator, StoresGenerator

GENERATORS: dict[str, type[Generator[Any]]] = {
    generator.suite: generator
    for generator in (LifecycleGenerator, StoresGenerator, QueueGenerator, RingGenerator)
}
