"""vLLM's weight prefetch offloader as a ring."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.offloader.base import set_offloader
from vllm.model_executor.offloader.prefetch import PrefetchOffloader

from kvconform.core.setups import RingSetup
from kvconform.protocols import Bench


def ring(
    setup: RingSetup, modules: list[torch.nn.Module], bench: Bench, cls: Any = PrefetchOffloader
) -> Sequence[Any]:
    offloader = cls(setup.group_size, setup.num_in_group, setup.prefetch_step)
    set_offloader(offloader)
    wrapped = offloader.wrap_modules(module for module in modules)
    offloader.post_init()
    return list(wrapped)
