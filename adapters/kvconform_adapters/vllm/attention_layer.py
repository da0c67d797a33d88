"""What a connector finds when it asks the config for the model's attention layers."""

from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend


class FingerprintBackend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "FLASH_ATTN"  # whose layout the cache has

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **more: Any
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size


class AttentionLayer(AttentionLayerBase):  # type: ignore[misc]
    kv_cache: Any = None

    def get_attn_backend(self) -> type[FingerprintBackend]:
        return FingerprintBackend

    def get_kv_cache_spec(self, vllm_config: Any) -> None:
        """The worker answers for all layers."""

    get_kv_cache_config = get_kv_cache_spec
