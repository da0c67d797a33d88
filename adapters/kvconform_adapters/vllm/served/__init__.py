"""Asks vLLM what a `vllm serve` line or a model's config means. Nothing is served or loaded."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from kvconform.core.errors import UsageError

Result = TypeVar("Result")


def _answer(pipe: Connection, read: Callable[..., Any], *arguments: Any) -> None:
    logging.disable(logging.WARNING)  # of kernels and compilers, which are not used
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = tempfile.tempdir = folder
        try:
            pipe.send(read(*arguments))
        except UsageError as error:
            pipe.send(error)


def in_a_fork(read: Callable[..., Result], *arguments: Any) -> Result:
    """A model's code registers layers and operators for good, and a line sets variables."""
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork").Process(
        target=_answer, args=(theirs, read, *arguments)
    )
    fork.start()
    theirs.close()
    try:
        answer = ours.recv()
    except EOFError:
        raise RuntimeError("the process that read the config failed; the log says why") from None
    finally:
        fork.join()
    if isinstance(answer, UsageError):
        raise answer
    return cast(Result, answer)
