"""Decides when Python's garbage collector may run."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from unittest import mock

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# Python counts objects, and an engine's few tensors hold megabytes.
_EXAMPLES_BETWEEN_FULL_COLLECTIONS = 16
_examples = itertools.count(1)


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """Turns garbage collection off during the imports and first uses of torch and vLLM. Collecting
    would take a third of their time and free almost nothing, and each later collection would walk
    their million objects."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Turns garbage collection off during an example. Its timing depends on all that the process
    did before, and the tensors that it frees would make a replay go another way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            if not next(_examples) % _EXAMPLES_BETWEEN_FULL_COLLECTIONS:
                gc.collect()


@contextlib.contextmanager
def ignoring_calls_to_collect() -> Iterator[None]:
    """Ignores the garbage collection calls of a starting engine. The engine expects a process of
    its own, so it collects and then freezes the heap, which would keep every example's engine
    alive."""
    with mock.patch.multiple(gc, collect=lambda generation=2: 0, freeze=lambda: None):
        yield
