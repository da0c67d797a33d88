"""A `VllmConfig` for a set-up, with no weights, tokenizer or download."""

import copy
import functools
import itertools
import os
from pathlib import Path
from typing import Any

import torch
from vllm import config
from vllm.model_executor.models.registry import ModelRegistry

from kvconform.core.setups import EngineSetup
from kvconform_adapters.vllm import cache_specs, compat, images, seams

_MODEL_FOLDER = Path(__file__).parent / "model"
_DRAFTER_FOLDER = Path(__file__).parent / "drafter"
_engine_numbers = itertools.count()


@seams.stand_in
class FingerprintForCausalLM(torch.nn.Module):
    """Has the methods by which vLLM knows a text generator. It is never built or run; without
    it, vLLM would inspect a real architecture in a subprocess."""

    supports_pp = True

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any) -> None: ...
    def make_empty_intermediate_tensors(self, *shape: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


class HybridFingerprintForCausalLM(FingerprintForCausalLM):
    """vLLM applies its checks and defaults for Mamba hybrids to this one."""

    is_hybrid = has_inner_state = True


for _model in (FingerprintForCausalLM, HybridFingerprintForCausalLM):
    ModelRegistry.register_model(_model.__name__, _model)
# vLLM takes only architectures that it knows for MTP drafters. This is the plainest.
ModelRegistry.register_model("MiMoMTPModel", FingerprintForCausalLM)


@functools.cache
def _multimodal(text_only: type) -> type:
    model = images.with_a_processor(text_only)
    ModelRegistry.register_model(model.__name__, model)
    return model


def model_config(setup: EngineSetup) -> Any:
    """Connectors size their buffers from it, so it has to agree with the cache."""
    heads = setup.kv_heads * setup.ranks
    model: type = HybridFingerprintForCausalLM if setup.has_state else FingerprintForCausalLM
    model = _multimodal(model) if setup.multimodal else model
    shape = {
        "num_hidden_layers": setup.layers * len(setup.groups),
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // setup.head_replicas),
        "head_dim": setup.head_size,
        "hidden_size": heads * setup.head_size,
    }
    if chunk := max(group.attention_chunk or 0 for group in setup.groups):
        shape["attention_chunk_size"] = chunk  # by which some releases refuse a drafter
    mla = {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 1,  # on any number of ranks, or a pair would have two models
        "kv_lora_rank": setup.cached_head_size - 2,
        "qk_rope_head_dim": 2,
    }
    overrides = tuple((shape | mla if setup.mla else shape).items())
    # A copy, because vLLM notes in it that it has been checked.
    return copy.copy(_model_config(model.__name__, setup.max_model_len, setup.dtype, overrides))


@functools.cache
def _model_config(architecture: str, max_model_len: int, dtype: str, overrides: Any) -> Any:
    return config.ModelConfig(
        model=str(_MODEL_FOLDER),
        skip_tokenizer_init=True,
        dtype=dtype,
        max_model_len=max_model_len,
        enforce_eager=True,
        mm_processor_cache_gb=0,
        hf_overrides=dict(overrides, architectures=[architecture]),
    )


@functools.cache
def _speculative_config(tokens: int, multi_module: bool, max_model_len: int) -> Any:
    speculative = config.SpeculativeConfig(
        method="mtp",
        model=str(_DRAFTER_FOLDER),
        num_speculative_tokens=tokens,
        target_model_config=model_config(EngineSetup(max_model_len=max_model_len)),
        target_parallel_config=config.ParallelConfig(),
    )
    modules = tokens if multi_module else 1
    speculative.draft_model_config.hf_config.update(
        {"num_nextn_predict_layers": modules, "n_predict": modules}
    )
    return speculative


def vllm_config(
    setup: EngineSetup, kv_transfer: dict[str, Any], hybrid: bool, device: torch.device
) -> Any:
    defaults = {
        "kv_load_failure_policy": setup.on_load_failure,
        # Connectors name shared-memory files after it.
        "engine_id": f"kvconform-{os.getpid()}-{next(_engine_numbers)}",
    }
    drafter = setup.draft_tokens, setup.multi_module_draft, setup.max_model_len
    compat.choose_runner(setup.v1_runner)
    return config.VllmConfig(
        model_config=model_config(setup),
        speculative_config=copy.copy(_speculative_config(*drafter)) if drafter[0] else None,
        device_config=config.DeviceConfig(device),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=setup.ranks,
            pipeline_parallel_size=setup.stages,
            decode_context_parallel_size=setup.shards,
        ),
        cache_config=config.CacheConfig(
            block_size=setup.largest_block // setup.shards,
            enable_prefix_caching=not setup.no_prefix_caching,
            mamba_block_size=setup.state_block if setup.has_state else None,
            gpu_memory_utilization=0.01,  # or the worker refuses a GPU that others use too
            num_gpu_blocks_override=setup.device_blocks,
            cache_dtype=cache_specs.cache_dtype(setup),
            **compat.cache_options(setup),
        ),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=min(setup.max_running, setup.token_budget),
            max_num_batched_tokens=setup.tokens_in_a_step,
            max_model_len=setup.max_model_len,
            long_prefill_token_threshold=setup.chunk_limit or 0,
            enable_chunked_prefill=not setup.no_chunked_prefill,
            is_encoder_decoder=False,
            policy="priority" if setup.priority else "fcfs",
            async_scheduling=setup.async_scheduling,
            disable_hybrid_kv_cache_manager=not hybrid,
        ),
        kv_transfer_config=config.KVTransferConfig(**defaults | kv_transfer),
    )
