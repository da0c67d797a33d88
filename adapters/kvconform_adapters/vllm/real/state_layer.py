"""A Mamba layer, as the runner sees it. Only a model with states imports this."""

from typing import Any

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from kvconform_adapters.vllm import cache_specs, seams
from kvconform_adapters.vllm.real.layers import Attention, Backend, Builder


@GDNAttentionMetadataBuilder.register
class _StateBuilder(Builder):
    """The runner says which rows are speculative only to the builders of Mamba layers."""


@seams.stand_in
class _StateBackend(Backend):
    @staticmethod
    def get_builder_cls() -> type:
        return _StateBuilder


@seams.stand_in
class State(Attention, MambaBase):  # type: ignore[misc]
    backend: type = _StateBackend

    @property
    def _mamba_spec(self) -> Any:
        return self._spec.spec if cache_specs.HAS_LAYER_CONFIGS else self._spec

    @property
    def mamba_type(self) -> Any:
        return self._mamba_spec.mamba_type

    def get_state_shape(self) -> Any:
        return self._mamba_spec.shapes

    def get_state_dtype(self) -> Any:
        return self._mamba_spec.dtypes

    def copy_functions(self) -> Any:
        return (get_temporal_copy_spec,) * len(self._mamba_spec.shapes)
