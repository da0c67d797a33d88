"""Chooses between vLLM's own worker and the imitation of it. Nothing else makes that choice."""

import functools

import torch

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.protocols import Bench, WorkerKind
from kvconform_adapters.vllm import platform, seams
from kvconform_adapters.vllm.worker import Worker


def _why_imitate(asked_for: WorkerKind, is_simulated: bool) -> str | None:
    if hasattr(torch, "npu"):
        return "since vllm-ascend has a runner of its own"
    if seams.is_among("<0.26"):
        return "as always before vLLM 0.26"
    if not (is_simulated or platform.has_triton()):
        return "since the runner's kernels need Triton, which is not installed"
    return "with --worker fast" if asked_for == "fast" else None


@functools.cache
def load_worker(asked_for: WorkerKind, is_simulated: bool) -> type[Worker]:
    """Call it before the first example too, since vLLM's imports must not see the device."""
    if _why_imitate(asked_for, is_simulated):
        from kvconform_adapters.vllm.imitation.worker import ImitatedWorker

        return ImitatedWorker
    with platform.without_triton():
        from kvconform_adapters.vllm.real.worker import RealWorker
    return RealWorker


def describe_engine(asked_for: WorkerKind, is_simulated: bool) -> dict[str, str]:
    from vllm.platforms import current_platform

    reason = _why_imitate(asked_for, is_simulated)
    copy_kernel = "the simulator's" if is_simulated else "vLLM's own"
    if not hasattr(torch.ops._C_cache_ops, "swap_blocks_batch"):
        copy_kernel = "none of vLLM's; on CUDA, one cuMemcpyAsync for each block"
    return {
        "runner": f"imitated, {reason}" if reason else "vLLM's own",
        "platform": type(current_platform).__bases__[0].__name__,
        "copy_kernel": copy_kernel,
    }


def worker_for(setup: EngineSetup, bench: Bench) -> type[Worker]:
    reason = _why_imitate(bench.worker, bench.detects_races)
    reason = reason or ("for the V1 runner" if setup.v1_runner else None)
    bench.trace.emit(trace.WorkerChosen(imitated_because=reason))
    worker = load_worker("fast" if reason else bench.worker, bench.detects_races)
    # No real device traces or holds a Triton kernel, so there vLLM is to take its plain copies.
    platform.offer_triton(bench.detects_races)
    return worker
