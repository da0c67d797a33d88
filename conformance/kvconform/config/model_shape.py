"""The `[model]` table of the settings: the shape of the KV cache that a connector is given."""

from dataclasses import replace
from functools import partial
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
    IndexerBytes,
    KVHeads,
    Layers,
    Strict,
)
from kvconform.core.space import ServedModel
from kvconform.core.validation import in_file, validate
from kvconform.protocols import Capability, Subject

_OF_A_MODEL: set[Capability] = {
    "hybrid",
    "window-only",
    "state",
    "mla",
    "hybrid-mla",
    "chunked-local",
    "circular",
    "indexer",
}
"""With a model given, the subject keeps only those of these that the model needs."""
_GRANTED: set[Capability] = {
    "ranks",
    "stages",
    "multimodal",
    "indexer",
    "quantised",
    "kernel-blocks",
}
"""Whoever asks for one of these says that the subject is meant to have it."""


class ModelShape(Strict):
    config: Path | None = None
    """A `config.json`, its folder, or a Hugging Face name. The keys given here take precedence."""
    layers: Layers | None = None
    kv_heads: KVHeads | None = None
    head_size: HeadSize | None = None
    dtype: DType | None = None
    mla: bool | None = None
    indexer_bytes: IndexerBytes | None = None
    quantised: bool | None = None
    kernel_block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)
    multimodal: bool | None = None
    ranks: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    stages: int | None = Field(default=None, ge=1, le=MAX_RANKS)
    block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)

    def setup_keys(self) -> dict[str, Any]:
        """Those that are given here."""
        return self.model_dump(exclude={"config", "block_size"}, exclude_none=True)

    def applied_to(self, subject: Subject) -> Subject:
        if not self.config:
            return self._shaped(subject, None)
        read = subject.read_model or (lambda config: "only vLLM can read it")
        if isinstance(model := read(str(self.config)), ServedModel):
            try:
                return self._shaped(subject, model)
            except UsageError as error:
                model = str(error)
        problem = (
            f"the search is not of the model in {self.config.name}: {model}. Its shape can be "
            "given as kv_heads, head_size and mla under [model]"
        )
        return replace(self._shaped(subject, None), unmodelled=[problem])

    def _shaped(self, subject: Subject, model: ServedModel | None) -> Subject:
        shape = dict(model.shape) if model else {}
        if "kv_heads" in shape:  # the ranks share them out
            shape["kv_heads"] = max(1, shape["kv_heads"] // (self.ranks or 1))
        if self.stages and self.stages > 1:
            shape["layers"] = self.stages + 1
        block_size = self.block_size or (self.kernel_block_size and 2 * self.kernel_block_size)
        space = replace(
            subject.space,
            model=model,
            fixed={**subject.space.fixed, **shape, **self.setup_keys()},
            block_sizes=(block_size,) if block_size else subject.space.block_sizes,
        )
        setup = validate(EngineSetup, space.defaults(), partial(in_file, "[model]"), lambda at: ())
        capabilities = {*subject.capabilities, *(c for c in _GRANTED if c in setup.needs)}
        if setup.stages > 1 or "circular" in setup.kinds:
            capabilities.discard("drafts")
        if model:
            if lacking := sorted(setup.needs - capabilities):
                raise UsageError(f"it needs the capability {lacking[0]}")
            capabilities -= {c for c in _OF_A_MODEL if c not in setup.needs}
        return replace(subject, space=space, capabilities=capabilities)
