"""What differs among vLLM releases, keyed on what a release has. The ranges of releases only tell
a name that has changed from one that is not there yet. For the KV cache's layout, see
`cache_specs`."""

import os
from collections.abc import Collection
from typing import Any

from vllm.config import CacheConfig, VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.worker.utils import AttentionGroup

from kvconform.core.setups import EngineSetup
from kvconform_adapters.vllm import seams

HAS_V1_RUNNER = seams.has(VllmConfig, "_validate_v2_model_runner", "<0.34")
LAYS_OUT_BY_HEAD = seams.has(seams.module_of(AttentionGroup), "allocate_kv_cache", ">=0.29")
HAS_RETENTION = seams.has(CacheConfig, "prefix_cache_retention_interval", ">=0.29")
HAS_MATCH_UNIT = seams.has(CacheConfig, "prefix_match_unit", ">=0.26")
REPORTS_FAILED_REQUESTS = seams.has(KVConnectorOutput, "failed_recving", ">=0.30")
_RUNNER_CHOICE = ("use_v2_model_runner", "_validate_v2_model_runner")
_VLLMS_RUNNER_CHOICE = {k: v for k, v in vars(VllmConfig).items() if k in _RUNNER_CHOICE}


def prepare() -> None:
    # Each engine is meant to have a process of its own.
    seams.patch(seams.module_of(EngineCore), enable_envs_cache=lambda *args, **kwargs: None)


def choose_runner(v1: bool) -> None:
    """Releases that have two choose by the model and by whether Triton is there, neither of which
    says anything about a connector."""
    if seams.has(VllmConfig, "use_v2_model_runner", ">=0.22,<0.34"):
        seams.patch(
            VllmConfig,
            use_v2_model_runner=property(lambda self: not v1),
            _validate_v2_model_runner=lambda self: None,
        )
    elif HAS_V1_RUNNER:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0" if v1 else "1"


def let_vllm_choose_the_runner() -> None:
    """Undoes what `choose_runner` has patched."""
    seams.patch(VllmConfig, **_VLLMS_RUNNER_CHOICE)


def resumed_requests(cached: Any) -> Collection[str]:
    """Those whose new blocks replace their tables. Only the V1 runner is sent any."""
    resumed: Collection[str] = seams.optional(cached, "resumed_req_ids", "<0.34", ())
    return resumed


def cache_options(setup: EngineSetup) -> dict[str, Any]:
    options = seams.fields(CacheConfig, ">=0.34", enable_extensible_kv_cache=False)
    options |= seams.fields(
        CacheConfig, ">=0.29", prefix_cache_retention_interval=0 if setup.retention else None
    )
    options |= seams.fields(
        CacheConfig, "<0.35", mamba_cache_mode="align" if setup.has_state else "none"
    )
    if setup.match_unit:
        options |= seams.fields(CacheConfig, ">=0.26", prefix_match_unit=setup.match_unit)
    return options


def block_copies(scheduler_output: Any) -> list[Any]:
    """The copies on write that a step begins with."""
    return list(seams.optional(scheduler_output, "kv_cache_block_copies", ">=0.26") or ())


def failed_loads(connector_output: Any) -> set[str]:
    return set(connector_output.failed_recving if REPORTS_FAILED_REQUESTS else ())
