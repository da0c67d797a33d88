"""What vLLM's worker needs of a machine as it starts: process groups and an allocator."""

import contextlib
import functools
import os
from typing import Any

from vllm.utils.torch_utils import current_stream
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from kvconform.core import source
from kvconform_adapters.vllm import seams


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@functools.cache
def install() -> None:
    source.look_through(current_stream.__module__)
    os.environ["VLLM_PP_TRANSPORT"] = "nccl"  # the other one shares memory between processes
    seams.patch(Worker, _scoped_allocator_max_split=lambda *a, **k: contextlib.nullcontext())
    # These are for a process of the worker's own.
    module = seams.module_of(Worker)
    seams.patch(module, init_worker_distributed_environment=_nothing, set_random_seed=_nothing)
    seams.patch(module, ">=0.28", set_torch_threads_for_runtime=_nothing)
    seams.patch(module, ">=0.33", HAS_TRITON=True)
    # It would search all installed packages for plug-ins, for each example.
    runner = seams.module_of(GPUModelRunner)
    seams.patch(runner, ">=0.31", build_custom_logits_processors=lambda *args, **kwargs: [])
