"""The `[model]` table of the settings: the shape of the KV cache that a connector is given."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from kvconform.core.errors import UsageError
from kvconform.core.setups import (
    MAX_BLOCK_SIZE,
    MAX_RANKS,
    DType,
    EngineSetup,
    HeadSize,
    KVHeads,
    Layers,
    Strict,
)
from kvconform.core.validation import in_file, read_text, validate


class ModelShape(Strict):
    config: Path | None = None
    """A Hugging Face `config.json`, from which the keys that are not given here are taken."""
    layers: Layers | None = None
    kv_heads: KVHeads | None = None
    head_size: HeadSize | None = None
    dtype: DType | None = None
    mla: bool | None = None
    multimodal: bool | None = None
    ranks: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)

    def setup_keys(self) -> dict[str, Any]:
        given = self.model_dump(exclude={"config", "block_size"}, exclude_none=True)
        keys = (_read_config(self.config) if self.config else {}) | given
        source = str(self.config or "[model]")
        validate(EngineSetup, keys, lambda at: in_file(source, at), lambda at: ())
        return keys


def _read_config(path: Path) -> dict[str, Any]:
    """Not the number of layers: each one costs time, and two show what more would."""
    try:
        whole = json.loads(read_text(path))
        config = {k: v for k, v in (whole | whole.get("text_config", {})).items() if v is not None}
        dtype = {"dtype": config.get("dtype", config.get("torch_dtype", "float16"))}
        if "kv_lora_rank" in config:
            latent = config["kv_lora_rank"] + config["qk_rope_head_dim"]
            return {"mla": True, "head_size": latent} | dtype
        heads = config["num_attention_heads"]
        return dtype | {
            "kv_heads": config.get("num_key_value_heads", heads),
            "head_size": config.get("head_dim") or config["hidden_size"] // heads,
        }
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    except KeyError as error:
        advice = "give kv_heads and head_size under [model] instead"
        raise UsageError(f"{path}: it has no {error}; {advice}") from None
    except (TypeError, AttributeError, ZeroDivisionError):
        raise UsageError(f"{path}: not a model's config.json") from None
