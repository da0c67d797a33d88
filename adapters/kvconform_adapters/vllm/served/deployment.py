"""Says what the `VllmConfig` of a `vllm serve` line fixes, in kvconform's terms."""

import contextlib
import dataclasses
import os
import re
import sys
from typing import Any

from vllm import envs
from vllm.plugins import load_general_plugins

from kvconform.config.deployment import Deployment
from kvconform.config.environment import TMP
from kvconform.config.serve_lines import ServeLine
from kvconform.core.errors import UsageError
from kvconform.core.features import Keys
from kvconform.core.setups import MAX_RANKS
from kvconform.core.space import ServedModel
from kvconform_adapters.vllm import compat, seams, served
from kvconform_adapters.vllm.seams import sources
from kvconform_adapters.vllm.served import engine_config, layout
from kvconform_adapters.vllm.transfer_config import EXTRA

_MOST_DRAFTS = 8
# By the names of vLLM's arguments. Any other of the groups below is named as not modelled.
_SCALES = re.compile(
    "block_size|memory|num_gpu_blocks|offloading_size|encoder_cache_size"
    "|max_num_(seqs|batched_tokens|scheduled_tokens|queued)"
)
_FOLLOWED = re.compile(
    "cache_dtype|enable_prefix_caching|prefix_match_unit|offloading_backend"
    "|long_prefill_token_threshold$|enable_chunked_prefill|scheduling_policy|async_scheduling$"
    "|disable_hybrid_kv_cache_manager|(tensor|pipeline|decode_context)_parallel_size"
    "|stream_interval|hash_algo|distributed_executor_backend"
)
_FOLLOWED_AS = {"prefix_cache_retention_interval": (0, None), "mamba_cache_mode": ("align",)}
_DECIDE_THE_CACHE = ("CacheConfig", "SchedulerConfig")
_NEAR_THE_CACHE = re.compile(
    "data_parallel_size$|context_parallel|interleave|attention|kv_events|ec_transfer|offload"
    "|dbo$|worker_cls|mamba"
)
# They describe the server's machine and network, or name a store that is in service.
_NOT_FOR_THE_RUN = re.compile(
    r"(CUDA|NCCL|UCX|GLOO|OMP|HF|LD|ASCEND|HCCL|PYTORCH|TORCH)_.*|PATH|TMPDIR|MOONCAKE_CONFIG_PATH"
    r"|VLLM_.*(HOST|PORT|IP|LAYOUT|PATH)"
)
_SHRUNK = [
    "the GPU's pool and each tier, in memory or on disk, to a few blocks or a few hundred",
    "blocks, windows, prompts and steps, to a few tokens or a few hundred",
    "the model, to two layers in each cache group",
]


def _transfer_config(config: Any) -> dict[str, Any] | None:
    """Without the defaults, and without the id that each engine gets afresh."""
    transfer = config.kv_transfer_config
    if not (transfer and transfer.kv_connector):
        return None
    plain = type(transfer)()
    names = (field.name for field in dataclasses.fields(transfer))
    names = (name for name in names if name not in ("engine_id", "kv_load_failure_policy"))
    return {n: getattr(transfer, n) for n in names if getattr(transfer, n) != getattr(plain, n)}


def _move_the_tiers_folders(transfer: dict[str, Any], folder: str) -> None:
    """Keeps the run out of the server's own."""
    extra = transfer.get(EXTRA, {})
    for number, tier in enumerate(extra.get("secondary_tiers", [])):
        tier.update({"root_dir": f"{folder}/{number}"} if "root_dir" in tier else {})
    for number, child in enumerate(extra.get("connectors", [])):
        _move_the_tiers_folders(child, f"{folder}/{number}")


def _take_the_disk_tier(transfer: dict[str, Any]) -> Keys:
    """A plain tier of files becomes a set-up key, so that it can be damaged too."""
    extra = transfer.get(EXTRA, {})
    tiers, plain = extra.get("secondary_tiers", []), {"type", "root_dir"}
    if len(tiers) != 1 or tiers[0].get("type") != "fs" or "spec_module_path" in extra:
        return {}
    if any(key not in plain and not key.endswith("_threads") for key in tiers[0]):
        return {}
    transfer[EXTRA] = {k: v for k, v in extra.items() if k not in ("secondary_tiers", "spec_name")}
    return {"disk_tier": True}


def _switches(config: Any) -> Keys:
    scheduler, cache = config.scheduler_config, config.cache_config
    transfer, layout_name = config.kv_transfer_config, os.environ.get("VLLM_KV_CACHE_LAYOUT", "")
    retention = seams.optional(cache, "prefix_cache_retention_interval", ">=0.29")
    return {
        "async_scheduling": bool(scheduler.async_scheduling),
        "priority": scheduler.policy == "priority",
        "on_load_failure": transfer.kv_load_failure_policy,
        "no_prefix_caching": not cache.enable_prefix_caching,
        "no_chunked_prefill": not scheduler.enable_chunked_prefill,
        "retention": retention is not None,
        "full_graphs": config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        "head_major": compat.LAYS_OUT_BY_HEAD and "HN" in layout_name,
        "v1_runner": compat.HAS_V1_RUNNER and not getattr(config, "use_v2_model_runner", False),
    }


def _speculation(config: Any, into: Deployment) -> Keys:
    if not (speculative := config.speculative_config):
        return {}
    if (lookahead := getattr(config, "num_prefill_lookahead_tokens", None)) is None:
        lookahead = speculative.use_eagle()
    if not lookahead:
        into.unmodelled.append(
            f"the run is without speculative decoding: the method {speculative.method} is not "
            "scheduled as MTP and EAGLE are, and only those are modelled"
        )
        return {}
    into.left_out.append("the draft model's own KV cache")
    tokens = speculative.num_speculative_tokens
    into.shrunk += [f"the speculative tokens, to {_MOST_DRAFTS}"] * (tokens > _MOST_DRAFTS)
    return {"draft_tokens": min(tokens, _MOST_DRAFTS), "multi_module_draft": lookahead > 1}


def _requests_off(config: Any, is_multimodal: bool) -> list[str]:
    has_controls = bool(envs.VLLM_SERVER_DEV_MODE)  # which adds the endpoints for resets and sleep
    model = config.model_config
    has = {
        "adapter": config.lora_config,
        "image": is_multimodal,
        "streams": getattr(model._model_info, "supports_realtime", False),
        "sleep": model.enable_sleep_mode,
        **dict.fromkeys(("pause", "external reset", "forced reset"), has_controls),
    }
    return [name for name, is_on in has.items() if not is_on]


def _note_other_flags(parsed: engine_config.Parsed, into: Deployment) -> None:
    for name, group in parsed.given.items():
        flag, value = f"--{name.replace('_', '-')}", getattr(parsed.arguments, name)
        if _SCALES.search(name) or _FOLLOWED.search(name) or value in _FOLLOWED_AS.get(name, ()):
            continue
        if group in _DECIDE_THE_CACHE:
            into.unmodelled.append(f"the run is without {flag}, which kvconform does not model")
        elif _NEAR_THE_CACHE.search(name) and not into.ring:
            into.left_out.append(flag)


def _of_the_weights(config: Any) -> Deployment:
    offload = getattr(config, "offload_config", None)
    if offload and offload.prefetch.offload_group_size:
        names = ("group_size", "num_in_group", "prefetch_step")
        subject, ring = "prefetch", {n: getattr(offload.prefetch, f"offload_{n}") for n in names}
    elif offload and offload.uva.cpu_offload_gb:
        subject, ring = "uva", {"without_uva": envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA}
    else:
        raise UsageError(
            "this line moves neither KV cache nor weights off the GPU, so there is nothing to "
            "test. That takes --kv-offloading-size, --kv-transfer-config, --offload-group-size "
            "or --cpu-offload-gb"
        )
    return Deployment(
        subject=f"vllm:{subject}",
        ring=ring,
        kept=[f"{name} {value}" for name, value in ring.items()],
        shrunk=["the model's layers"],
        # A forward pass that raises ends a server's engine.
        requests_off=["fail_forward", *["reload"] * (not envs.VLLM_SERVER_DEV_MODE)],
    )


def _of_the_cache(
    config: Any, transfer: dict[str, Any], arguments: Any, most_ranks: int
) -> Deployment:
    _move_the_tiers_folders(transfer, TMP)
    disk_tier = _take_the_disk_tier(transfer)
    found = Deployment(subject=f"vllm:{transfer['kv_connector']}", kv_transfer_config=transfer)
    parallel = config.parallel_config
    ranks, stages = parallel.tensor_parallel_size, min(parallel.pipeline_parallel_size, MAX_RANKS)
    is_multimodal = engine_config.takes_images(config, arguments)
    keys = _switches(config) | disk_tier | _speculation(config, found)
    keys |= {"stages": stages if stages > 1 else None, "multimodal": is_multimodal}
    found.keys = {key: value for key, value in keys.items() if value}
    found.requests_off = _requests_off(config, is_multimodal)
    found.always = ["chunk_limit"] * bool(config.scheduler_config.long_prefill_token_threshold)
    has_match_unit = seams.optional(config.cache_config, "prefix_match_unit", ">=0.26")
    found.ranks, found.kept = ranks, [f"tensor parallelism of {ranks}"] * (ranks > 1)
    found.shrunk += _SHRUNK
    most_in_a_stage = 1 << (MAX_RANKS // stages).bit_length() - 1  # a power of two
    model = layout.of_arguments(arguments, min(most_ranks, most_in_a_stage))
    if isinstance(model, ServedModel):
        found.model = model
        found.always += ["match_unit"] * bool(has_match_unit and any(g.state for g in model.groups))
        found.shrunk += [f"the ranks, to {model.shape['ranks']}"] * (model.shape["ranks"] < ranks)
    else:
        found.unmodelled.append(f"the run is not of this model: {model}")
    return found


def _config_of(arguments: Any) -> Any:
    try:
        return engine_config.create(arguments)
    except UsageError:
        raise
    except Exception as error:
        if engine_config.has_a_language_model_within(arguments.model):
            with contextlib.suppress(Exception):
                return engine_config.create(arguments, text_only=True)
        cause = engine_config.why(error)
        raise UsageError(f"vLLM does not start with this line here: {cause}") from None


def _read(line: ServeLine, most_ranks: int) -> Deployment:
    os.chdir(line.folder or ".")
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)
    os.environ.update({k: v for k, v in line.env.items() if not k.endswith(("_IP", "_STATS"))})
    sys.path += filter(None, line.env.get("PYTHONPATH", "").split(os.pathsep))
    load_general_plugins()
    parsed = engine_config.parse(list(line.words))
    config = _config_of(parsed.arguments)
    if transfer := _transfer_config(config):
        found = _of_the_cache(config, transfer, parsed.arguments, most_ranks)
    else:
        found = _of_the_weights(config)
    _note_other_flags(parsed, found)
    found.env = {
        name: value
        for name, value in line.env.items()
        if not _NOT_FOR_THE_RUN.fullmatch(name)
        and (not name.startswith("VLLM_") or sources.connectors_use(name))
    }
    return found


def read(line: ServeLine, most_ranks: int = MAX_RANKS) -> Deployment:
    return served.in_a_fork(_read, line, most_ranks)
