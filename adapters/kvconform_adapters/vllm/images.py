"""What makes the fake model a multimodal one to vLLM. An image is one token."""

from typing import Any


def features(image: str) -> list[Any]:
    from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

    position = PlaceholderRange(offset=0, length=1)
    return [MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", image, position)]


def with_a_processor(model: type) -> type:
    """The scheduler asks it only how large an image may be."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.processing import BaseProcessingInfo

    class Info(BaseProcessingInfo):  # type: ignore[misc]
        def get_supported_mm_limits(self) -> dict[str, int]:
            return {"image": 1}

        def get_mm_max_tokens_per_item(self, *args: Any, **kwargs: Any) -> dict[str, int]:
            return {"image": 1}

    class Processor:
        def __init__(self, info: Any, *args: Any, **kwargs: Any) -> None:
            self.info = info

    register = MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=Processor)
    members = {"supports_multimodal": True}
    return register(type(f"Multimodal{model.__name__}", (model,), members))  # type: ignore[no-any-return]
