"""A set-up's caches in vLLM's terms, whichever way a release has to say them."""

import functools
from typing import Any, NamedTuple

import torch
from vllm.distributed.utils import get_pp_indices
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from kvconform.core.setups import EngineSetup, Group
from kvconform.protocols import Capability
from kvconform_adapters.vllm import compat, seams

specs: Any = seams.module_of(AttentionSpec)
managers: Any = seams.module_of(FullAttentionManager)
HAS_LAYER_CONFIGS = seams.has(specs, "KVCacheLayerConfig", ">=0.35")
"""Before, a spec's class said how its blocks are managed."""


def layouts_of_this_release() -> set[Capability]:
    has: dict[Capability, bool] = {
        "chunked-local": True,
        "indexer": True,
        "hybrid-mla": True,
        "circular": HAS_LAYER_CONFIGS,
        "quantised": seams.has(AttentionSpec, "state_content_bytes", ">=0.28"),
        "cache-dtype": True,
        "small-states": HAS_LAYER_CONFIGS,
        **dict.fromkeys(("kernel-blocks", "block-major"), compat.LAYS_OUT_BY_HEAD),
        "unequal-pages": HAS_LAYER_CONFIGS,
    }
    return {layout for layout, is_there in has.items() if is_there}


def cache_dtype(setup: EngineSetup) -> str:
    return "int8_per_token_head" if setup.quantised else setup.cache_dtype or "auto"


class Cache(NamedTuple):
    number: int
    """Among those of all stages."""
    group: Group
    is_indexer: bool = False


def caches_of(setup: EngineSetup, stage: int) -> dict[str, Cache]:
    """By layer name, in the order of a forward pass."""
    groups = [group for group in setup.groups for _ in range(setup.layers)]
    if setup.stages > 1:  # the kinds alternate, as in real models, so that each stage has all
        groups = [*setup.groups] * setup.layers
    caches = {}
    for n in range(*get_pp_indices(len(groups), stage, setup.stages)):
        module = "mixer" if groups[n].state else "self_attn.attn"
        caches[f"model.layers.{n}.{module}"] = Cache(n, groups[n])
        if setup.indexer_bytes:
            indexer = Cache(len(groups) + n, groups[n], is_indexer=True)
            caches[f"model.layers.{n}.self_attn.indexer.k_cache"] = indexer
    return caches


def _state_spec(setup: EngineSetup, group: Group, as_in_mamba2: bool) -> Any:
    size = setup.page_bytes // 2
    shapes = ((size // 2, 1), (1, 2, size // 4)) if as_in_mamba2 else ((size,),)
    spec = functools.partial(
        specs.MambaSpec,
        block_size=group.block_size,
        shapes=shapes,
        dtypes=(torch.float16,) * len(shapes),
    )
    if not as_in_mamba2:  # which is the default kind, and has two states
        from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

        spec = functools.partial(spec, mamba_type=MambaAttentionBackendEnum.LINEAR)
    drafts = {"num_speculative_blocks": setup.draft_tokens}
    if HAS_LAYER_CONFIGS:
        return managers.MambaManager.layer_config(spec(), enable_prefix_caching=True, **drafts)
    return spec(mamba_cache_mode="align", **drafts)


def _page_shape(setup: EngineSetup, cache: Cache) -> dict[str, Any]:
    heads = setup.heads_of(cache.group)
    shape = {"block_size": cache.group.block_size // setup.shards, "num_kv_heads": heads.number}
    if cache.is_indexer:
        return shape | {"head_size": setup.indexer_bytes, "dtype": torch.uint8}
    name = cache_dtype(setup)
    dtype = getattr(torch, setup.dtype) if name == "auto" else STR_DTYPE_TO_TORCH_DTYPE[name]
    shape |= {"head_size": heads.key_size, "dtype": dtype}
    if name != "auto":
        shape["kv_quant_mode"] = seams.get(specs, "get_kv_quant_mode")(name)
    if heads.value_size not in (0, heads.key_size):
        shape["head_size_v"] = heads.value_size
    if heads.bytes_each != (heads.key_size + heads.value_size) * dtype.itemsize:
        shape["state_content_bytes"] = heads.bytes_each
    return shape


def layer_spec(setup: EngineSetup, cache: Cache, is_of_a_pair: bool) -> Any:
    """Between two engines, a state goes as its convolution's part and its recurrent one."""
    group = cache.group
    if group.state:
        return _state_spec(setup, group, as_in_mamba2=is_of_a_pair)
    kind, parameters = {
        "full": ("FullAttention", {}),
        "window": ("SlidingWindow", {"sliding_window": group.window}),
        "attention_chunk": (
            "ChunkedLocalAttention",
            {"attention_chunk_size": group.attention_chunk},
        ),
        "circular": ("CircularBuffer", {}),
    }[group.kind]
    shape = _page_shape(setup, cache)
    if HAS_LAYER_CONFIGS:
        spec = (specs.MLAAttentionSpec if setup.mla else AttentionSpec)(**shape)
        return seams.get(managers, f"{kind}Manager").layer_config(spec, **parameters)
    if setup.mla:
        kind = "SlidingWindowMLA" if group.window else "MLAAttention"
    if setup.indexer_bytes and not cache.is_indexer:
        # As in real models. Some releases tell an MLA layer from its indexer by nothing else.
        shape["cache_dtype_str"] = "auto"
    return seams.get(specs, f"{kind}Spec")(**shape, **parameters)


def _is_of_kind(group: Any, kind: str) -> bool:
    if HAS_LAYER_CONFIGS:
        return issubclass(group.manager_cls, seams.get(managers, f"{kind}Manager"))
    return isinstance(_first_spec(group), getattr(specs, f"{kind}Spec", ()))


def kind_of(group: Any, with_history: bool = True) -> dict[str, Any] | None:
    """The keys of a `Group` that say how one of vLLM's is managed, unless there are none for it."""
    parameters = group.manager_config.params if HAS_LAYER_CONFIGS else _first_spec(group)
    if _is_of_kind(group, "Mamba"):
        return {"state": True}
    if HAS_LAYER_CONFIGS and _is_of_kind(group, "CircularBuffer"):
        return {"circular": True}
    if _is_of_kind(group, "FullAttention"):
        return {}
    if _is_of_kind(group, "ChunkedLocalAttention"):
        return {"attention_chunk": parameters.attention_chunk_size}
    if _is_of_kind(group, "SlidingWindow"):
        # With a multi-module drafter, vLLM allocates and caches some history before the window. A
        # connector that does not load it leaves those blocks to be hit with whatever they held.
        history = seams.optional(parameters, "extra_retained_tokens", ">=0.28", 0)
        return {"window": parameters.sliding_window + history * with_history}
    return None


def specs_by_layer(group: Any) -> dict[str, Any]:
    holder = group if HAS_LAYER_CONFIGS else group.kv_cache_spec
    if hasattr(holder, seams.spelling(holder, "kv_cache_specs")):
        return dict(holder.kv_cache_specs)
    return dict.fromkeys(group.layer_names or [""], holder)


def _first_spec(group: Any) -> Any:
    return next(iter(specs_by_layer(group).values()))


def block_size_of(group: Any) -> int:
    return int((group if HAS_LAYER_CONFIGS else group.kv_cache_spec).block_size)


def as_pages(cache: Any) -> torch.Tensor:
    """A state layer may have a tensor for each of its states, which lie end to end in a page."""
    if isinstance(cache, torch.Tensor):
        return cache
    first: torch.Tensor = cache[0]
    if len(cache) == 1:
        return first
    size = sum(state.numel() for state in cache) // len(first)
    return first.as_strided((len(first), size), (first.stride(0), 1))
