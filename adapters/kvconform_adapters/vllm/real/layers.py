"""The model's layers, as the runner sees them."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionMetadataBuilder

from kvconform.core.setups import EngineSetup
from kvconform.sim.simulation import active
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
        raise active().refuse(f"attention metadata ({name})")


class _Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, layer_names: list[str], config: Any, *more: Any) -> None:
        super().__init__(spec, layer_names, config, *more)
        self._layers = [config.compilation_config.static_forward_context[n] for n in layer_names]

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **more: Any) -> Any:
        fields = {name: getattr(common_attn_metadata, name) for name in _COMMON_FIELDS}
        metadata = _Metadata(block_table=common_attn_metadata.block_table_tensor, **fields)
        for layer in self._layers:  # a replayed graph has no forward context to read it from
            layer.metadata = metadata
        return metadata


class _Backend(FingerprintBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _Builder


class Attention(AttentionLayer, torch.nn.Module):
    metadata: Any = None
    backend: type = _Backend
    impl = SimpleNamespace(
        need_to_return_lse_for_decode=True, supports_mtp_with_cp_non_trivial_interleave_size=True
    )

    def __init__(self, spec: Any, setup: EngineSetup) -> None:
        torch.nn.Module.__init__(self)
        AttentionLayer.__init__(self, setup.kernel_block_size)
        self._spec = spec

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return self._spec

    get_kv_cache_config = get_kv_cache_spec


class State(Attention, MambaBase):  # type: ignore[misc]
    @property
    def _mamba_spec(self) -> Any:
        return getattr(self._spec, "spec", self._spec)

    @property
    def mamba_type(self) -> Any:
        return self._mamba_spec.mamba_type

    def get_state_shape(self) -> Any:
        return self._mamba_spec.shapes

    def get_state_dtype(self) -> Any:
        return self._mamba_spec.dtypes
