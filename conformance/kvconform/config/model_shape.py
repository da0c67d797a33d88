"""The `[model]` table of the settings: the shape of the KV cache that a connector is given."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Optional

from pydantic import Field, create_model

from kvconform.core.errors import UsageError
from kvconform.core.features import Keys, Trait, capabilities_for, capabilities_with, having
from kvconform.core.setups import MAX_BLOCK_SIZE, EngineSetup, Strict
from kvconform.core.space import ServedModel
from kvconform.core.validation import in_file, validate
from kvconform.protocols import Subject

_KEYS = {"layers", "kv_heads", "head_size", "dtype", "mla"}
_KEYS.update(feature.name for feature in having(Trait.MODEL_KEY))
_FIELDS: dict[str, Any] = {
    key: (Optional[field.rebuild_annotation()], None)  # noqa: UP045
    for key, field in EngineSetup.model_fields.items()
    if key in _KEYS
}
if TYPE_CHECKING:
    _SetupKeys = Strict
else:
    _SetupKeys = create_model("SetupKeys", __base__=Strict, **_FIELDS)


class ModelShape(_SetupKeys):
    config: Path | None = None
    """A `config.json`, its folder, or a Hugging Face name. The keys given here take precedence."""
    block_size: int | None = Field(default=None, ge=1, le=MAX_BLOCK_SIZE)

    def setup_keys(self) -> dict[str, Any]:
        """The set-up keys that `[model]` gives."""
        return self.model_dump(exclude={"config", "block_size"}, exclude_none=True)

    def applied_to(self, subject: Subject) -> Subject:
        given, model = self.setup_keys(), None
        if self.config:
            read = subject.read_model or (lambda config, ranks: "only vLLM can read it")
            model = read(str(self.config), given.get("ranks", 1))
        if isinstance(model, ServedModel):
            try:
                return shaped(subject, model, given, self.block_size)
            except UsageError as error:
                model = str(error)
        subject = shaped(subject, None, given, self.block_size)
        if not self.config:
            return subject
        problem = (
            f"the search is not of the model in {self.config.name}: {model}. Its shape can be "
            "given as kv_heads, head_size and mla under [model]"
        )
        return replace(subject, unmodelled=[problem])


def shaped(
    subject: Subject, model: ServedModel | None, given: Keys, block_size: int | None = None
) -> Subject:
    """The subject with only this model, and these set-up keys in place of the model's own."""
    shape = dict(model.shape) if model else {}
    if given.get("stages", 1) > 1:
        shape["layers"] = given["stages"] + 1
    block_size = block_size or 2 * given.get("kernel_block_size", 0)
    space = replace(
        subject.space,
        model=model,
        fixed={**subject.space.fixed, **shape, **given},
        block_sizes=(block_size,) if block_size else subject.space.block_sizes,
    )
    setup = validate(EngineSetup, space.defaults(), partial(in_file, "[model]"), lambda at: ())
    needs = capabilities_for(setup)
    capabilities = {*subject.capabilities, *(needs & capabilities_with(Trait.MODEL_KEY))}
    if setup.stages > 1 or "circular" in setup.kinds:
        capabilities.discard("drafts")
    if model:
        if lacking := sorted(needs - capabilities):
            raise UsageError(f"it needs the capability {lacking[0]}")
        capabilities -= capabilities_with(Trait.ARCHITECTURE) - needs
    return replace(subject, space=space, capabilities=capabilities)
