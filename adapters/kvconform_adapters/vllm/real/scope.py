"""Tells the simulator whether the runner or its connector is at work."""

import functools
from collections.abc import Callable
from typing import Any

from kvconform.core import source
from kvconform.sim.modes import call_as

source.look_through(__name__)

in_runner = functools.partial(call_as, True)


class InConnector:
    """A wrapper for each of its hooks."""

    last_error: Exception | None = None

    def __call__(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_as(False, hook, *args, **kwargs)
        except Exception as error:
            self.last_error = error
            raise
