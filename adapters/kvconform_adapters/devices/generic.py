"""Makes torch's device-generic streams and events those of the one accelerator.

The generic classes are built in, so they take no wrappers. Nor do the two families mix: a generic
stream has no handle to put a gate on, and older torch loses its wait for a CUDA event.
vllm-ascend replaces `torch.Event` in the same way.
"""

from collections.abc import Callable
from typing import Any

import torch


def _in_place_of(generic: type, own: type, make: Callable[..., Any]) -> type:
    class Alias(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (make if cls is alias else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is alias:
                return isinstance(instance, (generic, own))
            return super().__instancecheck__(instance)

    alias = Alias(generic.__name__, (own,), {})
    return alias


def install(module: Any) -> None:
    def event(device: Any = None, **flags: Any) -> Any:
        return module.Event(**flags)

    vars(torch).update(
        Event=_in_place_of(torch.Event, module.Event, event),
        Stream=_in_place_of(torch.Stream, module.Stream, module.Stream),
    )
    vars(torch.accelerator).update(current_stream=module.current_stream)
