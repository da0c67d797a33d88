"""Asks vLLM what a `vllm serve` line or a model's config means. Nothing is served or loaded."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def _quietly(read: Callable[..., Result], *arguments: Any) -> Result:
    logging.disable(logging.WARNING)  # of kernels and compilers, which are not used
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_CACHE_ROOT"] = tempfile.tempdir = folder
        return read(*arguments)


def in_a_fork(read: Callable[..., Result], *arguments: Any) -> Result:
    """A model's code registers layers and operators for good, and a line sets variables."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_quietly, read, *arguments).result()
