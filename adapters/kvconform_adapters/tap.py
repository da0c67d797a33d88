"""Pass-through wrappers: they watch a subject's hooks and change neither arguments nor answers."""

import functools
from collections.abc import Callable
from typing import Any


def tap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of one object's method through `wrapper(method, *args, **kwargs)`."""
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(functools.partial(wrapper, method)))
