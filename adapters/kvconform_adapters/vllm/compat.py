"""All that differs among vLLM releases, keyed on what a release has and never on its number."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from vllm import config as vllm_config
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker import utils as worker_utils

from kvconform.setups import EngineSetup, Group


def has_field(cls: type, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(cls))


def supported(cls: type, **values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if has_field(cls, name)}


def optional_hook(owner: object, name: str) -> Callable[..., Any]:
    return getattr(owner, name, lambda *args, **kwargs: None)


def prepare() -> None:
    # It would run a full collection for each engine, and keep every one of them alive.
    core.freeze_gc_heap = lambda: None
    # The worker here speaks the protocol of the V2 runner. Releases that have two choose by the
    # model and by whether Triton is there, neither of which says anything about a connector.
    if hasattr(vllm_config.VllmConfig, "use_v2_model_runner"):
        vllm_config.VllmConfig.use_v2_model_runner = property(lambda self: True)
        vllm_config.VllmConfig._validate_v2_model_runner = lambda self: None
    else:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"


HAS_RETENTION = has_field(vllm_config.CacheConfig, "prefix_cache_retention_interval")


def cache_options(retention: bool) -> dict[str, Any]:
    return supported(
        vllm_config.CacheConfig,
        prefix_cache_retention_interval=0 if retention else None,
        enable_extensible_kv_cache=False,
    )


REPORTS_FAILED_REQUESTS = has_field(KVConnectorOutput, "failed_recving")


def layer_spec(setup: EngineSetup, group: Group) -> Any:
    shape = {
        "block_size": group.block_size,
        "num_kv_heads": setup.kv_heads,
        "head_size": setup.cached_head_size * setup.largest_block // group.block_size,
        "dtype": getattr(torch, setup.dtype),
    }
    window = {"sliding_window": group.window} if group.window else {}
    if hasattr(kv_cache_interface, "KVCacheLayerConfig"):
        spec = (
            kv_cache_interface.MLAAttentionSpec if setup.mla else kv_cache_interface.AttentionSpec
        )
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        return manager.layer_config(spec(**shape), **window)
    if window:
        return kv_cache_interface.SlidingWindowSpec(**shape, **window)
    if setup.mla:
        return kv_cache_interface.MLAAttentionSpec(**shape)
    return kv_cache_interface.FullAttentionSpec(**shape)


def group_shape(group: Any) -> tuple[int, int | None]:
    """A KV cache group's block size and window."""
    if hasattr(group, "manager_config"):
        return group.block_size, getattr(group.manager_config.params, "sliding_window", None)
    return group.kv_cache_spec.block_size, getattr(group.kv_cache_spec, "sliding_window", None)


def allocate_kv_caches(
    config: Any, kv_cache_config: Any, specs: dict[str, Any], device: torch.device
) -> dict[str, torch.Tensor]:
    if hasattr(worker_utils, "allocate_kv_cache"):
        layout = config.cache_config.get_resolved_kv_cache_layout()
        return dict(worker_utils.allocate_kv_cache(kv_cache_config, device, layout))
    caches = {}
    for tensor in kv_cache_config.kv_cache_tensors:
        raw = torch.zeros(tensor.size, dtype=torch.int8, device=device)
        for name in tensor.shared_by:
            spec = specs[name]
            shape = kv_cache_config.num_blocks, spec.block_size, spec.num_kv_heads, -1
            caches[name] = raw.view(spec.dtype).view(shape).transpose(1, 2)
    return caches


def runner_output(sampled: dict[str, list[int]]) -> Any:
    indices = supported(ModelRunnerOutput, req_id_to_index={r: i for i, r in enumerate(sampled)})
    return ModelRunnerOutput(
        req_ids=list(sampled), sampled_token_ids=list(sampled.values()), **indices
    )


def post_forward(glue: Any, scheduler_output: Any) -> Any:
    takes_all = "scheduler_output" in glue.post_forward.__code__.co_varnames[:2]
    return glue.post_forward(scheduler_output if takes_all else scheduler_output.finished_req_ids)


def block_copies(scheduler_output: Any) -> list[tuple[int, int]]:
    return list(getattr(scheduler_output, "kv_cache_block_copies", None) or ())


def failed_loads(connector_output: Any) -> set[str]:
    return set(getattr(connector_output, "failed_recving", ()))


def report_hook(connector: Any) -> Any:
    """The hook from which this connector's reports come."""
    own = [getattr(connector, name, None) for name in ("get_finished", "get_transfer_results")]
    return next(
        (h for h in own if h and not h.__module__.endswith(".base")), connector.get_finished
    )


def offloading_features() -> set[str]:
    """What this release's OffloadingConnector can do."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common

    features = {
        "sync_load": has_field(common.TransferJob, "sync"),
        "load-failure": has_field(common.OffloadingWorkerMetadata, "failed_jobs"),
    }
    return {name for name, present in features.items() if present}


def offloading_chunk_alignment() -> int:
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    return int(inspect.getattr_static(CPUOffloadingSpec, "BLOCK_SIZE_ALIGNMENT", 1))


def simple_offload_blocks(connector: Any) -> int | None:
    """What the GPU worker answers when the engine asks for the size of the host tier."""
    return getattr(getattr(connector, "worker_handler", None), "num_cpu_blocks", None)
