"""vLLM's weight prefetch offloader as a ring."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.offloader.base import get_offloader, set_offloader
from vllm.model_executor.offloader.prefetch import PrefetchOffloader

from kvconform.core.setups import RingSetup
from kvconform.protocols import Bench


def ring(
    setup: RingSetup, modules: list[torch.nn.Module], bench: Bench, cls: Any = PrefetchOffloader
) -> Sequence[Any]:
    offloader = cls(setup.group_size, setup.num_in_group, setup.prefetch_step)
    # Any model that this process builds later would be wrapped by it.
    bench.cleanup.callback(set_offloader, get_offloader())
    set_offloader(offloader)
    wrapped = offloader.wrap_modules(module for module in modules)
    offloader.post_init()
    return list(wrapped)
