"""Puts what vLLM's model runner launches on a real device behind the compute stream's gate.

The runner's copies and kernels are not the subject's, so they are not traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvconform_adapters.devices.hooks import wrap
from kvconform_adapters.devices.session import HardwareSession


class _Operators(TorchDispatchMode):
    def __init__(self, session: HardwareSession) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session = session

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would cost time on every call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        session = self._session
        if session.is_in_runner and session.is_tracing and not func.is_view:
            devices = {arg.device.type for arg in args if isinstance(arg, torch.Tensor)}
            if session.torch_device.type in devices:
                session.before_a_launch_by_the_runner()
        return func(*args, **kwargs or {})


def _with_a_grid(session: HardwareSession, bind: Callable[..., Any], *args: Any) -> Any:
    if session.is_in_runner:
        session.before_a_launch_by_the_runner()
    return bind(*args)


@functools.cache
def watch_triton(triton: Any) -> None:
    """A kernel is launched as `kernel[grid](...)`."""

    def kernel() -> None: ...

    wrap(type(triton.jit(kernel)), "__getitem__", _with_a_grid)


def call_as(is_the_runner: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call vLLM's model runner, or a connector's hook from within it."""
    session = HardwareSession.current
    if session is None or session.is_in_runner == is_the_runner:
        return function(*args, **kwargs)
    with session.in_runner(is_the_runner):
        if not is_the_runner:
            return function(*args, **kwargs)
        with _Operators(session):
            return function(*args, **kwargs)
