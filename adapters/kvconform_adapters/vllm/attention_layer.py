"""What a connector finds when it asks the config for the model's attention layers."""

import functools
from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend

from kvconform_adapters.vllm import seams


@seams.stand_in
class FingerprintBackend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "FLASH_ATTN"  # whose layout the cache has

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **more: Any
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size


@functools.cache
def _taking_blocks_of(size: int, backend: type) -> type:
    taking = type(backend.__name__, (backend,), {})
    sizes = staticmethod(lambda *args, **kwargs: [size])
    seams.patch(taking, get_supported_kernel_block_sizes=sizes)
    return taking


@seams.stand_in
class AttentionLayer(AttentionLayerBase):  # type: ignore[misc]
    kv_cache: Any = None
    backend: type = FingerprintBackend

    def __init__(self, kernel_block_size: int | None) -> None:
        if kernel_block_size:
            self.backend = _taking_blocks_of(kernel_block_size, self.backend)

    def get_attn_backend(self) -> type:
        return self.backend

    def get_kv_cache_spec(self, vllm_config: Any) -> None:
        """The worker answers for all layers."""

    get_kv_cache_config = get_kv_cache_spec
