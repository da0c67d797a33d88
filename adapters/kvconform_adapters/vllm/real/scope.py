"""Tells the simulator whether the runner or its connector is at work."""

from collections.abc import Callable
from typing import Any

from kvconform.core import source
from kvconform.sim.simulation import active, local
from kvconform_adapters.vllm.real.model import FingerprintModel
from kvconform_adapters.vllm.real.sampling import Drafter, Sampler

source.look_through(__name__)


def in_runner(function: Callable[..., Any], *args: Any) -> Any:
    outer, local.is_in_runner = local.is_in_runner, True
    try:
        return function(*args)
    except AttributeError as error:
        if isinstance(error.obj, Sampler | Drafter | FingerprintModel):
            raise active().refuse(f"what this runner asks of its parts ({error})") from error
        raise
    finally:
        local.is_in_runner = outer


class InConnector:
    """A wrapper for each of its hooks."""

    last_error: Exception | None = None

    def __call__(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, local.is_in_runner = local.is_in_runner, False
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            self.last_error = error
            raise
        finally:
            local.is_in_runner = outer
