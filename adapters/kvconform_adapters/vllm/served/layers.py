"""Gets a model's cache groups from vLLM, by building the model without memory or weights."""

from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionImplBase, AttentionMetadataBuilder, MultipleOf

from kvconform_adapters.vllm import cache_specs, compat, platform, ranks, seams
from kvconform_adapters.vllm.attention_layer import FingerprintBackend
from kvconform_adapters.vllm.served import other_layers


class _NoKernels(AttentionImplBase):  # type: ignore[misc]
    is_sparse = True  # which spares an MLA layer the search for a prefill kernel
    supports_quant_query_input = supports_dense_mha_prefill = False

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...


class Backend(FingerprintBackend):
    """Layers ask for a back end as they are built. This one takes every cache."""

    get_impl_cls = staticmethod(lambda: _NoKernels)
    get_builder_cls = staticmethod(lambda: AttentionMetadataBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda *args, **kwargs: [MultipleOf(16)])


class Caches(NamedTuple):
    groups: list[Any]
    """vLLM's, for one rank of an engine with a single pipeline stage."""
    modules: dict[str, Any]
    """By the name of the layer."""
    layout: str


def _pretend_to_be_the_first_rank(config: Any) -> None:
    parallel, own_platform = config.parallel_config, type(current_platform)
    parallel.pipeline_parallel_size = parallel.data_parallel_size = 1
    parallel.enable_expert_parallel = parallel.enable_eplb = False
    tensor, context = parallel.tensor_parallel_size, parallel.decode_context_parallel_size
    sizes = {"_TP": tensor, "_WORLD": tensor, "_EP": tensor, "_DCP": context}
    groups = {name: ranks.Unconnected(size) for name, size in sizes.items()}
    groups |= dict.fromkeys(("_PP", "_PCP", "_DP", "_EPLB"), ranks.Unconnected(1))
    seams.patch(ranks.parallel_state(), **groups)
    own_platform.device_type = "meta"
    own_platform.current_device = lambda self: torch.device("meta")
    config.device_config.device = torch.device("meta")
    backend = f"{__name__}.{Backend.__name__}"
    seams.patch(own_platform, get_attn_backend_cls=lambda *args, **kwargs: backend)
    # On CUDA, layers would demand their kernels as they are built.
    seams.patch(own_platform, _enum=PlatformEnum.OOT)


def _leave_out_what_has_no_cache(config: Any) -> None:
    """The cache's dtype has been taken from the quantisation's config by now."""
    config.quant_config = config.lora_config = None
    config.compilation_config.mode = 0
    get_model_architecture(config.model_config)
    other_layers.let_fail()


def _build_the_decoder(config: Any) -> None:
    """An error does not matter once the list of all decoder layers has been built."""
    count, is_complete = config.model_config.get_total_num_hidden_layers(), False

    def extend(built: torch.nn.ModuleList, modules: Any) -> Any:
        nonlocal is_complete
        plain_extend(built, modules)
        caches = (module for module in built.modules() if isinstance(module, AttentionLayerBase))
        is_complete |= len(built) >= count and any(caches)
        return built

    plain_extend = torch.nn.ModuleList.extend
    seams.patch(torch.nn.ModuleList, extend=extend)
    try:
        initialize_model(config)
    except Exception:
        if not is_complete:
            raise


def _layer_specs(config: Any) -> Any:
    if cache_specs.HAS_LAYER_CONFIGS:
        from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

        return get_kv_cache_layer_configs(config)
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    return get_kv_cache_spec(config)


def _grouped(config: Any, layout: str) -> list[Any]:
    """As the engine does when it starts."""
    if compat.LAYS_OUT_BY_HEAD:
        config.cache_config.kv_cache_layout = layout
    if cache_specs.HAS_LAYER_CONFIGS:
        from vllm.v1.engine.core import get_global_kv_cache_groups

        return list(get_global_kv_cache_groups(config, [_layer_specs(config)]))
    from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

    return list(get_kv_cache_groups(config, _layer_specs(config)))


def _layout(config: Any) -> str:
    """The usual one, unless the line's variables, the connector or a layer ask for another."""
    layouts = ["LBNHC", "BLNHC", "LBHNC", "BLHNC"]
    if not compat.LAYS_OUT_BY_HEAD:
        return layouts[0]
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

    return str(resolve_kv_cache_layout(config, [layouts]).name)


def build(config: Any) -> Caches:
    _pretend_to_be_the_first_rank(config)
    with platform.without_triton(), set_current_vllm_config(config):
        _leave_out_what_has_no_cache(config)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            _build_the_decoder(config)
        current_platform.update_block_size_for_backend(config)
        layout = _layout(config)
        modules = config.compilation_config.static_forward_context
        return Caches(_grouped(config, layout), modules, layout)
