"""Keeps Python's garbage collector away from the million objects of torch and vLLM."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For imports and first uses. Collecting would take a third of their time and free almost
    nothing, and each later collection would walk all that they made."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
