"""What vLLM's worker needs of a machine as it starts: process groups, memory figures, UVA."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import model_runner

from kvconform.core import source
from kvconform.sim import tensors
from kvconform_adapters.vllm import ranks
from kvconform_adapters.vllm.real.sampling import Drafter

_FOR_A_PROCESS_OF_ITS_OWN = (
    "init_worker_distributed_environment",
    "freeze_gc_heap",
    "set_random_seed",
    "set_torch_threads_for_runtime",
    "report_usage_stats",
    "MemorySnapshot",
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@functools.cache
def install() -> None:
    vars(torch.ops._C).update(get_cuda_view_from_cpu_tensor=tensors.seen_from_the_device)
    source.look_through("vllm.utils.torch_utils")
    type(current_platform).check_if_supports_dtype = _nothing
    ranks.Group.prepare_communication_buffer_for_model = _nothing  # type: ignore[attr-defined]
    gpu_worker.Worker._scoped_allocator_max_split = lambda *args, **kwargs: contextlib.nullcontext()
    vars(gpu_worker).update(
        dict.fromkeys(_FOR_A_PROCESS_OF_ITS_OWN, _nothing),
        HAS_TRITON=True,
        request_memory=lambda *args, **kwargs: 1 << 30,
    )
    vars(model_runner).update(
        DeviceMemoryProfiler=lambda: contextlib.nullcontext(SimpleNamespace(consumed_memory=0)),
        # The worker puts ours in their place, once the model is there.
        Sampler=_nothing,
        RejectionSampler=_nothing,
        build_custom_logits_processors=lambda *args, **kwargs: [],
        init_speculator=Drafter,
    )
