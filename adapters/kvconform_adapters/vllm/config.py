"""A `VllmConfig` for a set-up, with no weights, tokenizer or download."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import torch
from vllm import config
from vllm.model_executor.models.registry import ModelRegistry

from kvconform.setups import EngineSetup
from kvconform_adapters.vllm import compat

_MODEL_FOLDER = Path(__file__).parent / "model"
_engine_numbers = itertools.count()


class FingerprintForCausalLM(torch.nn.Module):
    """Has the methods by which vLLM knows a text generator. It is never built or run; without
    it, vLLM would inspect a real architecture in a subprocess."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


ModelRegistry.register_model(FingerprintForCausalLM.__name__, FingerprintForCausalLM)


def model_config(setup: EngineSetup) -> Any:
    """Connectors size their buffers from it, so it has to agree with the cache."""
    shape = {
        "num_hidden_layers": setup.layers * len(setup.groups),
        "num_attention_heads": setup.kv_heads,
        "num_key_value_heads": setup.kv_heads,
        "head_dim": setup.head_size,
        "hidden_size": setup.kv_heads * setup.head_size,
    }
    latent = setup.cached_head_size if setup.mla else 0
    return _model_config(setup.max_model_len, setup.dtype, latent, tuple(shape.items()))


@functools.cache
def _model_config(max_model_len: int, dtype: str, latent: int, shape: Any) -> Any:
    mla = {"model_type": "deepseek_v3", "kv_lora_rank": latent - 2, "qk_rope_head_dim": 2}
    return config.ModelConfig(
        model=str(_MODEL_FOLDER),
        skip_tokenizer_init=True,
        dtype=dtype,
        max_model_len=max_model_len,
        enforce_eager=True,
        hf_overrides=dict(shape) | (mla if latent else {}),
    )


def vllm_config(
    setup: EngineSetup, kv_transfer: dict[str, Any], hybrid: bool, device: torch.device
) -> Any:
    defaults = {
        "kv_load_failure_policy": setup.on_load_failure,
        # Connectors name shared-memory files after it.
        "engine_id": f"kvconform-{os.getpid()}-{next(_engine_numbers)}",
    }
    return config.VllmConfig(
        model_config=model_config(setup),
        device_config=config.DeviceConfig(device),
        cache_config=config.CacheConfig(
            block_size=setup.largest_block,
            enable_prefix_caching=True,
            num_gpu_blocks_override=setup.device_blocks,
            **compat.cache_options(setup.retention),
        ),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=min(setup.max_running, setup.token_budget),
            max_num_batched_tokens=setup.token_budget,
            max_model_len=setup.max_model_len,
            enable_chunked_prefill=True,
            is_encoder_decoder=False,
            policy="priority" if setup.priority else "fcfs",
            async_scheduling=setup.async_scheduling,
            disable_hybrid_kv_cache_manager=not hybrid,
        ),
        kv_transfer_config=config.KVTransferConfig(**defaults | kv_transfer),
    )
