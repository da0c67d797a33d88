"""Asks vLLM for a real model's cache groups, by building the model without memory or weights."""

import json
import logging
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from vllm import config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import PlatformEnum, current_platform
from vllm.transformers_utils.config import get_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionImplBase, AttentionMetadataBuilder, MultipleOf

from kvconform.core.errors import UsageError, describe
from kvconform.core.setups import MAX_GROUPS, Group
from kvconform.core.space import ServedModel
from kvconform.core.validation import read_text
from kvconform_adapters.vllm import cache_specs, ranks, seams
from kvconform_adapters.vllm.attention_layer import FingerprintBackend
from kvconform_adapters.vllm.cache_specs import specs

_KIND_NAMES = {
    "full": "full attention",
    "window": "sliding window of {window} tokens",
    "attention_chunk": "chunked local attention, in chunks of {attention_chunk} tokens",
    "state": "recurrent states",
    "circular": "circular buffer",
}


class NotModelled(Exception):
    """The model has a cache that no set-up describes."""


class _NoKernels(AttentionImplBase):  # type: ignore[misc]
    is_sparse = True  # which spares an MLA layer the search for a prefill kernel
    supports_quant_query_input = supports_dense_mha_prefill = False

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...


class Backend(FingerprintBackend):
    """Layers ask for a back end as they are built, but their specs do not depend on it."""

    get_impl_cls = staticmethod(lambda: _NoKernels)
    get_builder_cls = staticmethod(lambda: AttentionMetadataBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda *args, **kwargs: [MultipleOf(16)])


def _require_a_config(name: str) -> None:
    from transformers.utils import cached_file

    try:
        cached_file(name, "config.json")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"[model]: cannot get the config of {name}: {describe(error).splitlines()[0]}\n"
            "Check the name. A gated model needs HF_TOKEN, and with HF_HUB_OFFLINE or no network "
            "the config must be cached. You can also name a config.json of your own."
        ) from None


def _text_config(name: str, folder: Path) -> Any:
    """Of the language model alone, since a vision tower has no KV cache."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if Path(name).is_file():  # vLLM wants a folder, and this name
        (folder / "config.json").write_text(read_text(Path(name)), "utf-8")
        name = str(folder)
    try:
        whole = get_config(name, trust_remote_code=False)
    except Exception:
        _require_a_config(name)
        raise
    text = whole.get_text_config()
    text.dtype = text.dtype or whole.dtype
    if set(text.architectures or ()).isdisjoint(ModelRegistry.get_supported_archs()) or any(
        architecture.endswith("Model") for architecture in text.architectures
    ):
        text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]]
    vars(text).pop("quantization_config", None)  # of the weights; it would ask for a GPU's kernels
    return text


def _vllm_config(name: str, folder: Path, hybrid: bool) -> Any:
    text = _text_config(name, folder)
    text.save_pretrained(folder)
    for architecture in text.architectures:  # else vLLM would inspect it in a process of its own
        if architecture in ModelRegistry.models:
            model = ModelRegistry.models[architecture].load_model_cls()
            ModelRegistry.register_model(architecture, model)
    model_config = config.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    return config.VllmConfig(
        model_config=model_config,
        device_config=config.DeviceConfig(torch.device("meta")),
        cache_config=config.CacheConfig(enable_prefix_caching=True),
        scheduler_config=config.SchedulerConfig(
            max_model_len=model_config.max_model_len,
            is_encoder_decoder=False,
            disable_hybrid_kv_cache_manager=not hybrid,
        ),
    )


def _groups_by_vllm(vllm_config: Any) -> list[Any]:
    platform = type(current_platform)
    platform.device_type, platform.current_device = "meta", lambda self: torch.device("meta")
    backend = f"{__name__}.{Backend.__name__}"
    seams.patch(platform, get_attn_backend_cls=lambda *args, **kwargs: backend)
    seams.patch(ranks.parallel_state(), **dict.fromkeys(("_EP", "_DP", "_EPLB"), ranks.Alone()))
    with config.set_current_vllm_config(vllm_config):
        with set_default_torch_dtype(vllm_config.model_config.dtype), torch.device("meta"):
            initialize_model(vllm_config)
        current_platform.update_block_size_for_backend(vllm_config)
        return cache_specs.grouped(vllm_config, _layer_specs(vllm_config))


def _layer_specs(vllm_config: Any) -> Any:
    if cache_specs.HAS_LAYER_CONFIGS:
        from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

        return get_kv_cache_layer_configs(vllm_config)
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    return get_kv_cache_spec(vllm_config)


def _shape_of(spec: Any) -> dict[str, Any]:
    if getattr(spec, "tokens_per_state", 1) != 1 or getattr(spec, "compress_ratio", 1) != 1:
        raise NotModelled("a cache that compresses several tokens into one entry")
    if not isinstance(spec, specs.AttentionSpec):
        raise NotModelled(f"a cache of the kind {type(spec).__name__}")
    is_mla = isinstance(spec, (specs.MLAAttentionSpec, getattr(specs, "SlidingWindowMLASpec", ())))
    if is_mla and spec.dtype == torch.uint8:
        return {"indexer_bytes": -(-spec.head_size // 8) * 8}  # it must hold whole fingerprints
    if not is_mla and getattr(spec, "head_size_v", spec.head_size) != spec.head_size:
        raise NotModelled("keys and values of different sizes")
    dtype = str(spec.dtype).removeprefix("torch.")
    return {
        "kv_heads": spec.num_kv_heads,
        "head_size": spec.head_size,
        "dtype": dtype,
        "mla": is_mla,
    }


def _described(group: Group, shape: dict[str, Any], layers: int) -> str:
    parts = [_KIND_NAMES[group.kind].format(**group.model_dump())]
    if shape:
        heads = "MLA, 1 KV head" if shape["mla"] else f"{shape['kv_heads']} KV heads"
        parts.append(f"{heads} of size {shape['head_size']} in {shape['dtype']}")
    if "indexer_bytes" in shape:
        parts.append("with an indexer's keys")
    return ", ".join([*parts, f"{layers} caches"])


def _as_set_up(theirs: list[Any]) -> ServedModel:
    groups, description, shape = [], [], dict[str, Any]()
    for number, their_group in enumerate(theirs):
        if (kind := cache_specs.kind_of(their_group)) is None:
            raise NotModelled("a group whose blocks are managed in a way of its own")
        groups.append(group := Group(block_size=cache_specs.block_size_of(their_group), **kind))
        layers, own = cache_specs.specs_in(their_group), dict[str, Any]()
        for layer_shape in () if group.state else map(_shape_of, layers):
            if any(shape.setdefault(key, value) != value for key, value in layer_shape.items()):
                raise NotModelled("attention layers whose heads differ")
            own |= layer_shape
        description.append(f"group {number}: {_described(group, own, len(layers))}")
    while len(groups) > MAX_GROUPS:
        groups.remove(Counter(groups).most_common(1)[0][0])
    return ServedModel(tuple(groups), shape, tuple(description))


def _read(name: str, hybrid: bool) -> ServedModel | str:
    logging.disable(logging.WARNING)  # of kernels and compilers, which are not used
    # On CUDA, layers would demand their kernels as they are built.
    seams.patch(type(current_platform), _enum=PlatformEnum.OOT)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _as_set_up(_groups_by_vllm(_vllm_config(name, Path(folder), hybrid)))
    except UsageError:
        raise
    except NotModelled as error:
        return f"kvconform does not model {error}"
    except Exception as error:
        return f"vLLM cannot build it here ({describe(error).splitlines()[0]})"


def read(name: str, hybrid: bool) -> ServedModel | str:
    """Without `hybrid`, vLLM gives local attention the blocks of full attention."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        try:
            json.loads(read_text(Path(name)))
        except json.JSONDecodeError as error:
            raise UsageError(f"{name}: not valid JSON: {error}") from None
    # In a process of its own, since a model's code registers layers and operators for good.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_read, name, hybrid).result()
