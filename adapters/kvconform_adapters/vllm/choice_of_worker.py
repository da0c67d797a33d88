"""Which worker an example gets."""

import functools
import sys

import torch

from kvconform import trace
from kvconform.core.errors import describe
from kvconform.core.setups import EngineSetup
from kvconform.protocols import Bench
from kvconform_adapters.vllm import platform
from kvconform_adapters.vllm.imitation.worker import ImitatedWorker
from kvconform_adapters.vllm.worker import Worker


@functools.cache
def load_real_worker() -> type[Worker] | str:
    """Or why this release's cannot be loaded."""
    if hasattr(torch, "npu"):
        return "vllm-ascend has a runner of its own"
    try:
        with platform.without_triton():
            from kvconform_adapters.vllm.real.worker import RealWorker
    except Exception as error:
        return f"this release's cannot be loaded here ({describe(error)})"
    return RealWorker


def worker_for(setup: EngineSetup, bench: Bench) -> type[Worker]:
    # No real device traces or holds a Triton kernel, so there vLLM is to take its plain copies.
    if offloader := sys.modules.get("vllm.v1.kv_offload.cpu.gpu_worker"):
        vars(offloader).update(HAS_TRITON=bench.detects_races and not hasattr(torch, "npu"))
    if bench.worker == "fast":
        return ImitatedWorker
    real = "the V1 runner was asked for" if setup.v1_runner else load_real_worker()
    real = "it was one stage of a pipeline" if setup.stages > 1 else real
    if isinstance(real, str):
        bench.trace.emit(trace.RunnerImitated(real))
        return ImitatedWorker
    return real
