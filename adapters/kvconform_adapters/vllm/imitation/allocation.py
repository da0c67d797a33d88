"""Allocates the KV cache as a release's runner does."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from kvconform.core.setups import EngineSetup
from kvconform_adapters.vllm import compat
from kvconform_adapters.vllm.cache_specs import block_size_of, kind_of, specs


def allocate(
    config: Any, kv_cache_config: Any, setup: EngineSetup, layers: dict[str, Any], device: Any
) -> dict[str, torch.Tensor]:
    if compat.LAYS_OUT_BY_HEAD:
        from vllm.v1.worker.utils import allocate_kv_cache

        layout = config.cache_config.get_resolved_kv_cache_layout()
        kernel_sizes = [
            block_size_of(group) if kind_of(group) == {"state": True} else setup.kernel_block_size
            for group in kv_cache_config.kv_cache_groups
        ]
        sizes = kernel_sizes if setup.kernel_block_size else None
        return dict(allocate_kv_cache(kv_cache_config, device, layout, sizes))
    caches: dict[str, Any] = {}
    for tensor in kv_cache_config.kv_cache_tensors:
        raw = torch.zeros(tensor.size, dtype=torch.int8, device=device)
        for name in tensor.shared_by:
            spec = layers[name]
            if isinstance(spec, specs.MambaSpec):
                pages = raw.view(kv_cache_config.num_blocks, 1, 1, -1)
                as_states = [pages.view(torch.float16).flatten(1)]
                caches[name] = pages if hasattr(AttentionLayerBase, "bind_kv_cache") else as_states
                continue
            shape = kv_cache_config.num_blocks, spec.block_size, spec.num_kv_heads, -1
            caches[name] = raw.view(spec.dtype).view(shape).transpose(1, 2)
    return caches
