"""What differs among vLLM releases, keyed on what a release has and never on its number. For the
KV cache's layout, that is in `cache_specs`."""

import dataclasses
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vllm import config as vllm_config
from vllm.v1.engine import core
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker import utils as worker_utils

from kvconform.core.setups import EngineSetup


@functools.cache
def has_field(cls: type, name: str) -> bool:
    return any(field.name == name for field in dataclasses.fields(cls))


def supported(cls: type, **values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if has_field(cls, name)}


def optional_hook(owner: object, name: str) -> Callable[..., Any]:
    return getattr(owner, name, lambda *args, **kwargs: None)


HAS_V1_RUNNER = bool(importlib.util.find_spec("vllm.v1.worker.kv_connector_model_runner_mixin"))
LAYS_OUT_BY_HEAD = hasattr(worker_utils, "allocate_kv_cache")
HAS_RETENTION = has_field(vllm_config.CacheConfig, "prefix_cache_retention_interval")
HAS_MATCH_UNIT = has_field(vllm_config.CacheConfig, "prefix_match_unit")


@functools.cache
def keeps_prefills_out_of_graphs() -> bool:
    """Even one of a single token. Its runner's source is read, since importing it may fail."""
    runner = Path(worker_utils.__file__).with_name("gpu").joinpath("model_runner.py")
    source = runner.read_text("utf-8")
    return "has_prefill" in source and "decode_graph_eligible" not in source


def prepare() -> None:
    # It would run a full collection for each engine, and keep every one of them alive.
    core.freeze_gc_heap = lambda: None
    core.enable_envs_cache = lambda: None  # each engine is meant to have a process of its own
    if HAS_V1_RUNNER:
        v1_runner_mixin()


def v1_runner_mixin() -> Any:
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

    return KVConnectorModelRunnerMixin


def choose_runner(v1: bool) -> None:
    """Releases that have two choose by the model and by whether Triton is there, neither of which
    says anything about a connector."""
    if hasattr(vllm_config.VllmConfig, "use_v2_model_runner"):
        vllm_config.VllmConfig.use_v2_model_runner = property(lambda self: not v1)
        vllm_config.VllmConfig._validate_v2_model_runner = lambda self: None
    else:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0" if v1 else "1"


def resumed_requests(cached: Any) -> Collection[str]:
    """Those whose new blocks replace their tables. Only the V1 runner is sent any."""
    return getattr(cached, "resumed_req_ids", ())


def replace_current_config(config: Any) -> None:
    vars(sys.modules[vllm_config.VllmConfig.__module__]).update(_current_vllm_config=config)


def cache_options(setup: EngineSetup) -> dict[str, Any]:
    return supported(
        vllm_config.CacheConfig,
        prefix_cache_retention_interval=0 if setup.retention else None,
        prefix_match_unit=setup.match_unit,
        mamba_cache_mode="align" if setup.has_state else "none",
        enable_extensible_kv_cache=False,
        cache_dtype="int8_per_token_head" if setup.quantised else "auto",
    )


REPORTS_FAILED_REQUESTS = has_field(KVConnectorOutput, "failed_recving")


def runner_output(sampled: dict[str, list[int]]) -> Any:
    indices = supported(ModelRunnerOutput, req_id_to_index={r: i for i, r in enumerate(sampled)})
    return ModelRunnerOutput(
        req_ids=list(sampled), sampled_token_ids=list(sampled.values()), **indices
    )


@functools.cache
def _parameters(owner: type, method: str) -> Collection[str]:
    return inspect.signature(getattr(owner, method)).parameters


def pre_forward(glue: Any, scheduler_output: Any, input_batch: Any, attn_metadata: Any) -> None:
    kind: type = type(glue)
    known = {"input_batch": input_batch, "attn_metadata": attn_metadata}
    taken = {name: known[name] for name in _parameters(kind, "pre_forward") if name in known}
    glue.pre_forward(scheduler_output, **taken)


def post_forward(glue: Any, scheduler_output: Any, has_drafter: bool) -> Any:
    kind: type = type(glue)
    parameters = _parameters(kind, "post_forward")
    if has_drafter and "defer_finalize" in parameters:  # until the drafter has written its KV
        output = glue.post_forward(scheduler_output.finished_req_ids, defer_finalize=True)
        glue.finalize_step()
        return output
    takes_all = "scheduler_output" in parameters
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
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    features = {
        "region-per-rank": getattr(CPUOffloadingSpec, "SHARED_REGION_PER_RANK", False),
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
