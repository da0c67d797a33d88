"""Says in set-up keys what vLLM's cache groups for a model are."""

from collections import Counter
from typing import Any, NamedTuple

from pydantic import ValidationError

from kvconform.core.errors import UsageError
from kvconform.core.setups import MAX_GROUPS, MAX_RANKS, EngineSetup, Group, in_whole_fingerprints
from kvconform.core.space import ServedModel, Space
from kvconform_adapters.vllm import cache_specs, served
from kvconform_adapters.vllm.cache_specs import specs
from kvconform_adapters.vllm.served import engine_config, layers
from kvconform_adapters.vllm.served.engine_config import NotModelled

_KIND_NAMES = {
    "full": "full attention",
    "window": "sliding window of {window} tokens",
    "attention_chunk": "chunked local attention, in chunks of {attention_chunk} tokens",
    "state": "Mamba states",
    "circular": "circular buffer",
}
_MOST_BLOCKS_IN_A_BLOCK = 16
_MLA_SPECS = (specs.MLAAttentionSpec, getattr(specs, "SlidingWindowMLASpec", ()))


class _Page(NamedTuple):
    """An attention layer's, on one rank."""

    kv_heads: int
    head_size: int
    value_head_size: int
    head_bytes: int
    is_mla: bool
    dtype: str

    def __str__(self) -> str:
        sizes = dict.fromkeys(filter(None, (self.head_size, self.value_head_size)))
        heads = "MLA, " * self.is_mla + f"{self.kv_heads} KV head" + "s" * (self.kv_heads > 1)
        return f"{heads} of size {' and '.join(map(str, sizes))} in {self.dtype}"


def _page_of(spec: Any) -> _Page:
    if not isinstance(spec, specs.AttentionSpec):
        raise NotModelled(f"it has a cache of the kind {type(spec).__name__}")
    if getattr(spec, "tokens_per_state", 1) != 1 or getattr(spec, "compress_ratio", 1) != 1:
        raise NotModelled("it has a cache that does not keep one entry for each token")
    is_mla = isinstance(spec, _MLA_SPECS)
    values = 0 if is_mla else getattr(spec, "head_size_v", None) or spec.head_size
    size = getattr(spec, "real_page_size_bytes", spec.page_size_bytes)
    head_bytes = in_whole_fingerprints(size // spec.block_size // spec.num_kv_heads)
    dtype = str(spec.dtype).removeprefix("torch.")
    return _Page(spec.num_kv_heads, spec.head_size, values, head_bytes, is_mla, dtype)


class _Reader:
    def __init__(self, config: Any) -> None:
        self._model = config.model_config
        self._ranks = config.parallel_config.tensor_parallel_size
        self._shards = config.parallel_config.decode_context_parallel_size
        if self._model.runner_type != "generate" or self._model.is_encoder_decoder:
            raise NotModelled("it is not a decoder that generates text")
        self._caches = layers.build(config)
        self._cache_dtype = config.cache_config.cache_dtype
        self._indexers: set[int] = set()

    def _pages_in(self, their_group: Any) -> list[_Page]:
        """One for each shape. An indexer's cache is a layer that computes no attention."""
        pages, named = [], cache_specs.specs_by_layer(their_group)
        has_mla = any(hasattr(self._caches.modules[name], "kv_lora_rank") for name in named)
        for name, spec in named.items():
            page = _page_of(spec)
            if has_mla and not hasattr(self._caches.modules[name], "impl"):
                self._indexers.add(page.head_bytes)
            else:
                pages.append(page)
        return list(dict.fromkeys(pages))

    def _groups(self) -> list[tuple[Group, _Page | None, str]]:
        groups = []
        for number, theirs in enumerate(self._caches.groups):
            if (kind := cache_specs.kind_of(theirs, with_history=False)) is None:
                raise NotModelled("it has a cache whose blocks are managed in a way of its own")
            is_state, size = "state" in kind, cache_specs.block_size_of(theirs)
            group = Group.model_construct(
                block_size=size * (1 if is_state else self._shards), **kind
            )
            for page in [None] if is_state else self._pages_in(theirs):
                parts = [_KIND_NAMES[group.kind].format(**kind), *([str(page)] if page else [])]
                parts += [f"as {self._cache_dtype}"] * bool(page and self._cache_dtype != "auto")
                parts += ["with an indexer's keys"] * bool(page and self._indexers)
                parts.append(f"{len(theirs.layer_names)} caches, in blocks of {size} tokens")
                groups.append((group, page, f"group {number}: {', '.join(parts)}"))
        return groups

    def _shape(self, page: _Page, ranks: int) -> dict[str, Any]:
        """The set-up keys, by the attention layers with the largest blocks."""
        is_in_bytes = page.dtype not in ("float16", "bfloat16", "float32")
        if is_in_bytes and self._cache_dtype == "auto":
            raise NotModelled(f"its layers choose a cache of {page.dtype} themselves")
        heads = 0 if page.is_mla else self._model.get_total_num_kv_heads()
        keys = {
            "kv_heads": page.kv_heads,
            "head_size": page.head_size,
            "dtype": str(self._model.dtype).removeprefix("torch.") if is_in_bytes else page.dtype,
            "mla": page.is_mla,
            "cache_dtype": self._cache_dtype if is_in_bytes else None,
            "indexer_bytes": max(self._indexers, default=None),
            "ranks": ranks,
            "head_replicas": max(1, ranks // heads) if heads and page.kv_heads == 1 else 1,
            "context_parallel": self._shards > 1,
            "block_major": self._caches.layout[0] == "B",
        }
        return {key: value for key, value in keys.items() if value is not None}

    def read(self, most_ranks: int) -> ServedModel:
        found = self._groups()
        if not (attention := [(group, page) for group, page, _ in found if page]):
            raise NotModelled("it has no attention layer with a KV cache")
        if len({page.is_mla for _, page in attention}) > 1:
            raise NotModelled("it has both MLA layers and other attention layers")
        largest, usual = max(
            attention, key=lambda both: (both[0].block_size, both[0].kind == "full")
        )
        shape = self._shape(
            usual, self._shards if self._shards > 1 else min(self._ranks, most_ranks)
        )
        plain = EngineSetup.model_construct(**shape).heads_of(Group())
        groups = []
        for group, page, _ in found:
            keys = group.model_dump(exclude_defaults=True)
            if group.circular:  # its block holds no more than the tokens of another group's
                keys["block_size"] = largest.block_size
            elif page and (page[:4] != plain or group.block_size != largest.block_size):
                keys |= _keys_of_a_group(page, shape)
            groups.append(Group.model_construct(**keys))
        while len(groups) > MAX_GROUPS and (most := Counter(groups).most_common(1)[0])[1] > 1:
            groups.remove(most[0])
        return _validated(ServedModel(tuple(groups), shape, tuple(line for _, _, line in found)))


def _keys_of_a_group(page: _Page, shape: dict[str, Any]) -> dict[str, Any]:
    keys = {"kv_heads": page.kv_heads, "head_size": page.head_size}
    if page.value_head_size not in (0, page.head_size):
        keys["value_head_size"] = page.value_head_size
    dense = EngineSetup.model_construct(**shape).heads_of(Group.model_construct(None, **keys))
    if dense.bytes_each != page.head_bytes:
        keys["head_bytes"] = page.head_bytes
    if shape["head_replicas"] > 1 and page.kv_heads > 1:  # it has enough heads for all ranks
        keys["head_replicas"] = 1
    return keys


def _validated(model: ServedModel) -> ServedModel:
    sizes = [group.block_size for group in model.groups]
    if any(max(sizes) % size for size in sizes) or max(sizes) > _MOST_BLOCKS_IN_A_BLOCK * min(
        sizes
    ):
        raise NotModelled(f"its groups have blocks of {sorted({*sizes})} tokens")
    try:
        EngineSetup(**Space(model=model, fixed=model.shape).defaults())
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise NotModelled(f"no set-up describes its cache ({cause})") from None
    return model


class _Unbuilt(str):
    """A reason that may lie in a part of the model that has no cache."""

    __slots__ = ()


def _read(arguments: Any, most_ranks: int, text_only: bool) -> ServedModel | str:
    try:
        return _Reader(engine_config.create(arguments, text_only)).read(most_ranks)
    except UsageError:
        raise
    except NotModelled as error:
        return str(error)
    except Exception as error:
        return _Unbuilt(f"vLLM cannot build it here ({engine_config.why(error)})")


def of_arguments(arguments: Any, most_ranks: int = MAX_RANKS) -> ServedModel | str:
    """A string says why the model is not modelled. If a multimodal model cannot be built as a
    whole, the language model within it is."""
    model = served.in_a_fork(_read, arguments, most_ranks, False)
    if isinstance(model, _Unbuilt) and engine_config.has_a_language_model_within(arguments.model):
        inner = served.in_a_fork(_read, arguments, most_ranks, True)
        return model if isinstance(inner, _Unbuilt) else inner
    return model


def of_model(name: str, ranks: int, hybrid: bool) -> ServedModel | str:
    """Without `hybrid`, vLLM gives local attention the blocks of full attention."""
    words = [name, f"--tensor-parallel-size={ranks}", "--enable-prefix-caching"]
    words += ["--disable-hybrid-kv-cache-manager"] * (not hybrid)
    return of_arguments(engine_config.parse(words).arguments)
