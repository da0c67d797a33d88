"""The part of the set-up space that one subject accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from kvconform.core.features import FEATURES, OPTIONS, Keys, Pick
from kvconform.core.setups import VLLM_DEFAULTS, EngineSetup, Group, Strict

_USUAL_BLOCK = 4
_USUAL_SPAN = 16
LONGEST_SEARCHED = 4096


@dataclass(frozen=True)
class ServedModel:
    """A real model's KV cache, as vLLM derives it from the model's config."""

    groups: tuple[Group, ...]
    shape: Mapping[str, Any]
    """Set-up keys."""
    description: tuple[str, ...]
    """A line for each group."""

    def has_the_groups_of(self, setup: EngineSetup) -> bool:
        return {group.kind for group in self.groups} == setup.kinds

    def shrunk(self, block_size: int, blocks: int = 2) -> list[dict[str, Any]]:
        """Its groups with `block_size` for the smallest block, and with windows and chunks of so
        many blocks, which short prompts get past."""
        groups, smallest = [], min(group.block_size for group in self.groups)
        for group in self.groups:
            size = group.block_size // smallest * block_size
            keys = group.model_dump(exclude_defaults=True) | {"block_size": size}
            if group.window:  # it ends with a block, one token past a block, or within one
                past = group.window % group.block_size
                keys["window"] = max(2, blocks * size + (past if past <= 1 else -1))
            if group.attention_chunk:
                keys["attention_chunk"] = blocks * size
            groups.append(keys)
        return groups


@dataclass(frozen=True)
class Space:
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Set-up keys that are not varied."""
    block_sizes: tuple[int, ...] = ()
    """The only ones that it takes, if it does not take all."""
    span: int = 0
    """It loads nothing for a prefix of fewer tokens."""
    left_out: frozenset[str] = frozenset()
    """The features and faults that the settings leave out, or that a deployment does not have."""
    off: frozenset[str] = frozenset()
    """Those that a deployment does not have."""
    always: frozenset[str] = frozenset()
    """The features that a deployment has, and whose values scale with the block size."""
    model: ServedModel | None = None
    """The only one that is searched, if the settings name one."""
    pinned: Mapping[str, Any] = field(default_factory=dict)
    """The keys under `[setup]`. Unlike `fixed`, they are no defaults for saved cases."""

    def pinned_in(self, setup: type[Strict]) -> dict[str, Any]:
        """The pinned keys of this kind of set-up. One that a queue shares applies to the engine."""
        keys = setup.model_fields.keys() - (
            {} if setup is EngineSetup else EngineSetup.model_fields
        )
        return {key: value for key, value in self.pinned.items() if key in keys}

    def groups_with(self, block_size: int) -> list[dict[str, Any]]:
        return self.model.shrunk(block_size) if self.model else [{"block_size": block_size}]

    def defaults(self) -> dict[str, Any]:
        if not (self.block_sizes or self.model or self.always):
            return dict(self.fixed)
        groups = self.groups_with(self.block_sizes[0] if self.block_sizes else _USUAL_BLOCK)
        largest = max(group["block_size"] for group in groups)
        room = {"token_budget": 8 * largest} if any("state" in group for group in groups) else {}
        return self.with_what_is_always_on({"groups": groups, **room, **self.fixed})

    def defaults_with(self, options: Mapping[str, Sequence[Any]]) -> Keys:
        """The default set-up, with the first value of each of a subject's options."""
        return {key: values[0] for key, values in options.items()} | self.defaults()

    def with_what_is_always_on(self, setup: Keys, pick: Pick = itemgetter(0)) -> Keys:
        for feature in (FEATURES[name] for name in sorted(self.always)):
            setup = setup if feature.is_on(setup) else feature.added_to(setup, pick, {})
        return setup

    def why_left_out(self, feature: str) -> str:
        if feature in self.off:
            return f"it needs {feature}, which the deployment does not have"
        return f"the settings leave out {feature}"

    def vllms_defaults(self, options: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Those of vLLM's defaults that a subject with these options accepts."""
        return {
            key: value
            for key, value in VLLM_DEFAULTS.items()
            if key not in {*self.fixed, *self.left_out, *self.always}
            and (key not in OPTIONS or value in options.get(key, ()))
        }

    def fit(self, setup: dict[str, Any], choice: int) -> dict[str, Any]:
        """A set-up that was drawn for small blocks and short prompts, stretched to suit."""
        groups = setup["groups"]
        if self.block_sizes and not {g["block_size"] for g in groups} <= set(self.block_sizes):
            size = self.block_sizes[choice % len(self.block_sizes)]
            groups = [group | {"block_size": size} for group in groups]
        smallest = min(self.block_sizes, default=_USUAL_BLOCK)
        stretch = max(1, self.span // _USUAL_SPAN, smallest // (2 * _USUAL_BLOCK))
        lengths = {
            key: min(setup[key] * stretch, LONGEST_SEARCHED)
            for key in ("max_model_len", "token_budget")
        }
        if "spare_blocks" in setup:
            lengths["spare_blocks"] = setup["spare_blocks"] * stretch * _USUAL_BLOCK // smallest
        if self.model:
            groups = self.model.shrunk(groups[0]["block_size"], (2, 3, 2, 1)[choice])
            largest = max(group["block_size"] for group in groups)
            lengths["max_model_len"] = max(lengths["max_model_len"], 3 * largest)
            if any(group.state for group in self.model.groups):  # a step must reach a block's end
                room = max(2 * largest, largest + self.fixed.get("draft_tokens", 0))
                lengths["token_budget"] = max(lengths["token_budget"], room)
        return setup | lengths | {"groups": groups}
