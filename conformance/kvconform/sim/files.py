"""Holds a background thread that has opened a file for writing, and so made it visible, empty."""

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from kvconform.sim.simulation import local


def _holding(original: Callable[..., Any], writes: Callable[..., Any]) -> Any:
    def open_and_stop(*args: Any, **kwargs: Any) -> Any:
        opened = original(*args, **kwargs)
        if local.simulation and writes(*args, **kwargs):
            local.simulation.scheduler.stop_if_held("file")
        return opened

    return open_and_stop


@contextlib.contextmanager
def stopping_writers() -> Iterator[None]:
    as_file = _holding(io.open, lambda file, mode="r", *_, **__: set(mode) & set("wxa"))
    as_descriptor = _holding(os.open, lambda path, flags, *_, **__: flags & os.O_CREAT)
    with (
        mock.patch.object(io, "open", as_file),
        mock.patch.object(builtins, "open", as_file),
        mock.patch.object(os, "open", as_descriptor),
    ):
        yield
