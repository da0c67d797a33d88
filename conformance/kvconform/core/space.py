"""The part of the set-up space that one subject accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconform.core.setups import OPTIONS, VLLM_DEFAULTS

_USUAL_BLOCK = 4
_USUAL_SPAN = 16
_LONGEST_SEARCHED = 4096


@dataclass(frozen=True)
class Space:
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Set-up keys that are not varied."""
    block_sizes: tuple[int, ...] = ()
    """The only ones that it takes, if it does not take all."""
    span: int = 0
    """It loads nothing for a prefix of fewer tokens."""
    left_out: frozenset[str] = frozenset()
    """The features and faults that the settings leave out."""

    def defaults(self) -> dict[str, Any]:
        groups = {"groups": [{"block_size": self.block_sizes[0]}]} if self.block_sizes else {}
        return {**groups, **self.fixed}

    def vllms_defaults(self, options: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Those that a subject with these options can take."""
        return {
            key: value
            for key, value in VLLM_DEFAULTS.items()
            if key not in {*self.fixed, *self.left_out}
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
            key: min(setup[key] * stretch, _LONGEST_SEARCHED)
            for key in ("max_model_len", "token_budget")
        }
        if "spare_blocks" in setup:
            lengths["spare_blocks"] = setup["spare_blocks"] * stretch * _USUAL_BLOCK // smallest
        groups = [g | {"window": g["window"] * stretch} if "window" in g else g for g in groups]
        return setup | lengths | {"groups": groups} | dict(self.fixed)
