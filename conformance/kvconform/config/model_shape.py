"""The `[model]` table of the settings: the shape of the KV cache that a connector is given."""

import dataclasses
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
        space, notes = subject.space, list(subject.notes)
        if self.config and subject.read_model:
            space = dataclasses.replace(space, model=subject.read_model(str(self.config)))
        elif self.config:
            notes.append(f"{self.config.name} was not read, since only a vLLM connector's run can")
        shape = dict(space.model.shape) if space.model else {}
        if "kv_heads" in shape:  # the ranks share them out
            shape["kv_heads"] = max(1, shape["kv_heads"] // (self.ranks or 1))
        shape |= {"layers": self.stages + 1} if self.stages and self.stages > 1 else {}
        space = dataclasses.replace(
            space,
            fixed={**space.fixed, **shape, **self.setup_keys()},
            block_sizes=(self.block_size,) if self.block_size else space.block_sizes,
        )
        if self.kernel_block_size and not space.block_sizes:
            space = dataclasses.replace(space, block_sizes=(2 * self.kernel_block_size,))
        source = str(self.config or "[model]")
        setup = validate(
            EngineSetup, space.defaults(), lambda at: in_file(source, at), lambda _: ()
        )
        capabilities = {*subject.capabilities, *(c for c in _GRANTED if c in setup.needs)}
        if space.model:
            if lacking := sorted(setup.needs - capabilities):
                raise UsageError(f"{source}: {subject.name} lacks the capability {lacking[0]} here")
            capabilities -= {c for c in _OF_A_MODEL if c not in setup.needs}
        return dataclasses.replace(subject, space=space, capabilities=capabilities, notes=notes)
