"""Says a set-up in the flags of `vllm serve`."""

import json
import shlex
from typing import Any

from kvconform.core.setups import EngineSetup
from kvconform_adapters.vllm import cache_specs, compat

_LAYERS = {
    "window": "sliding windows",
    "state": "Mamba layers",
    "attention_chunk": "chunked local attention",
    "circular": "a circular buffer",
}


def _variables(setup: EngineSetup) -> dict[str, object]:
    layout = ("BL" if setup.block_major else "LB") + ("HNC" if setup.head_major else "NHC")
    return {
        "VLLM_KV_CACHE_LAYOUT": layout if setup.block_major or setup.head_major else None,
        "VLLM_USE_V2_MODEL_RUNNER": int(not setup.v1_runner) if compat.HAS_V1_RUNNER else None,
    }


def _flags(setup: EngineSetup) -> dict[str, object]:
    """True stands for a flag with no value, and None or False for one that is left out."""
    speculation = {"method": "mtp", "num_speculative_tokens": setup.draft_tokens}
    has_prefixes_to_retain = compat.HAS_RETENTION and setup.kinds != {"full"}
    return {
        "tensor-parallel-size": setup.ranks > 1 and setup.ranks,
        "pipeline-parallel-size": setup.stages > 1 and setup.stages,
        "decode-context-parallel-size": setup.context_parallel and setup.ranks,
        "kv-cache-dtype": cache_specs.cache_dtype(setup).replace("auto", "") or None,
        "speculative-config": json.dumps(speculation) if setup.draft_tokens else None,
        "async-scheduling" if setup.async_scheduling else "no-async-scheduling": True,
        "scheduling-policy": setup.priority and "priority",
        "long-prefill-token-threshold": setup.chunk_limit,
        "no-enable-chunked-prefill": setup.no_chunked_prefill,
        "no-enable-prefix-caching": setup.no_prefix_caching,
        "enable-prefix-caching": setup.has_state,
        "prefix-match-unit": setup.match_unit,
        "prefix-cache-retention-interval": has_prefixes_to_retain
        and not setup.retention
        and "None",
        "enforce-eager": not setup.full_graphs,
    }


def _model(setup: EngineSetup) -> list[str]:
    has = {
        **{words: kind in setup.kinds for kind, words in _LAYERS.items()},
        "no full attention": "full" not in setup.kinds,
        "MLA": setup.mla,
        "an indexer": bool(setup.indexer_bytes),
        "fewer KV heads than ranks": setup.head_replicas > 1,
        "layers whose pages differ in size": setup.has_unequal_pages,
        "several MTP modules": setup.multi_module_draft,
        "image inputs": setup.multimodal,
    }
    return [words for words, is_there in has.items() if is_there]


def serve_line(setup: EngineSetup, kv_transfer_config: dict[str, Any]) -> str:
    """Without the sizes of pools, blocks and steps, which a server has at its own scale."""
    words = [f"{name}={value}" for name, value in _variables(setup).items() if value is not None]
    words += ["vllm", "serve", "MODEL"]
    for flag, value in _flags(setup).items():
        words += [f"--{flag}", *([] if value is True else [str(value)])] if value else []
    config = kv_transfer_config | {"kv_load_failure_policy": setup.on_load_failure}
    line = shlex.join([*words, "--kv-transfer-config", json.dumps(config)])
    return f"{line}  # MODEL has {', '.join(has)}" if (has := _model(setup)) else line
