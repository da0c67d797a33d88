"""Pass-through wrappers: they watch a subject's hooks and change neither arguments nor answers."""

import functools
from collections.abc import Callable
from typing import Any

from kvconform.trace import Trace


def tap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of one object's method through `wrapper(method, *args, **kwargs)`."""
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(functools.partial(wrapper, method)))


def in_scheduler_hook(
    events: Trace, name: str, hook: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    events.scheduler_hook = name
    try:
        return hook(*args, **kwargs)
    finally:
        events.scheduler_hook = None
