"""The model's layers, as the runner sees them."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder

from kvconform.core.setups import EngineSetup
from kvconform.protocols import DeviceSession
from kvconform_adapters.vllm import compat, seams
from kvconform_adapters.vllm.attention_layer import AttentionLayer, FingerprintBackend

_COMMON_FIELDS = (
    "num_actual_tokens",
    "max_query_len",
    "max_seq_len",
    "query_start_loc",
    "seq_lens",
    "slot_mapping",
)


class _Metadata(SimpleNamespace):
    """There is no back end, so a connector that reads any other field cannot be judged."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self.refuse(f"attention metadata ({name})")


@seams.stand_in
class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(
        self, spec: Any, layer_names: list[str], config: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(spec, layer_names, config, *args, **kwargs)
        self._layers = [config.compilation_config.static_forward_context[n] for n in layer_names]

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **more: Any) -> Any:
        fields = {name: seams.get(common_attn_metadata, name) for name in _COMMON_FIELDS}
        # For a Mamba layer, the runner marks with -1 the rows that are not speculative.
        drafts = more.get("num_decode_draft_tokens_cpu")
        fields["drafts_in_rows"] = [] if drafts is None else drafts.tolist()
        fields["block_table"] = common_attn_metadata.block_table_tensor
        metadata = _Metadata(refuse=self._layers[0].refuse, **fields)
        for layer in self._layers:  # a replayed graph has no forward context to read it from
            layer.metadata = metadata
        return metadata


@seams.stand_in
class Backend(FingerprintBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return Builder


@functools.cache
def _with_heads_of(elements: int) -> type:
    """Older releases ask the back end for a cache's shape, which MLA and scales change."""

    def shape(num_blocks: int, block_size: int, num_kv_heads: int, *args: Any, **more: Any) -> Any:
        return num_blocks, num_kv_heads, block_size, elements

    return type(f"Backend{elements}", (Backend,), {"get_kv_cache_shape": staticmethod(shape)})


@seams.stand_in
class _Implementation:
    need_to_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True


@seams.stand_in
class Attention(AttentionLayer, torch.nn.Module):
    metadata: Any = None
    backend: type = Backend
    impl = _Implementation()

    def __init__(self, spec: Any, setup: EngineSetup, device: DeviceSession) -> None:
        torch.nn.Module.__init__(self)
        AttentionLayer.__init__(self, setup.kernel_block_size)
        self._spec, self.refuse = spec, device.refuse
        if not compat.LAYS_OUT_BY_HEAD and hasattr(spec, "num_kv_heads"):
            slots = spec.block_size * spec.num_kv_heads * spec.dtype.itemsize
            self.backend = _with_heads_of(spec.page_size_bytes // slots)

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return self._spec

    get_kv_cache_config = get_kv_cache_spec
