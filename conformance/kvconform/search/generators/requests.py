"""Draws requests: their options, and how their prompts relate to earlier ones."""

from functools import cached_property
from typing import Any

from kvconform.cases.actions import Submit
from kvconform.core.features import Keys
from kvconform.core.setups import EngineSetup
from kvconform.search.generators.generator import Generator
from kvconform.search.generators.lengths import Lengths

# One name serves as both, since keys that merely join the two would confuse them.
_TENANTS = ((None, None), ("x", None), ("y", None), (None, "x"), (None, "y"), ("x", "y"))


class Requests:
    def __init__(
        self, draw: Generator[Any], setup: EngineSetup, constant: int | None = None
    ) -> None:
        self._draw, self._setup, self.lengths = draw, setup, Lengths(draw, setup, constant)

    @cached_property
    def _enabled_options(self) -> list[str]:
        """Those that this example's requests may have."""
        return [
            key for key in ("tenant", "skips_cache", "stops", "streams") if self._draw.chance(4)
        ]

    def options(self) -> Keys:
        def has(option: str) -> bool:
            return option in self._enabled_options and self._draw.chance(2)

        setup = self._setup
        is_a_pair = "prefill-decode" in self._draw.subject.capabilities
        options: Keys = {
            "priority": self._draw.rng.integer(0, 2) if setup.priority else 0,
            "engine": self._draw.rng.integer(0, 1) if max(setup.engines, setup.decoders) > 1 else 0,
            "skips_cache": has("skips_cache") and not is_a_pair,
            "stops": has("stops"),
            "streams": has("streams"),
        }
        if has("tenant"):
            options["salt"], options["adapter"] = self._draw.pick(_TENANTS)
        if setup.multimodal and self._draw.chance(2):
            options["image"] = self._draw.pick((None, "x", "y"))
        return options

    def make(self, tokens: int, like: Submit | None = None, **keys: Any) -> Submit:
        tokens = min(tokens, self.lengths.longest)
        keys = {"max_tokens": self.lengths.output(tokens)} | keys
        if like:
            keys |= {
                "prefix": like.request,
                **like.model_dump(include={"salt", "adapter", "image"}),
            }
        plain = Submit(request=self._draw.new_name(), tokens=tokens, **keys)
        varied = plain.model_copy(update=self.options())
        return varied if self._draw.driver.allows(varied) else plain

    def related_to(self, like: Submit, side_by_side: int = 1) -> Submit:
        lengths = self.lengths
        match self._draw.pick(("same",) * 4 + ("longer", "fork", "fresh", "whole pool")):
            case "same":
                return self.make(like.tokens, like)
            case "longer":
                added = lengths.up_to(2 * self._setup.alignment)
                return self.make(like.tokens + self._draw.pick((0, like.max_tokens)) + added, like)
            case "fork":
                shared, rejoins = lengths.up_to(like.tokens), self._draw.pick((None, None, None, 1))
                tokens = self._draw.pick((like.tokens, shared + 1, lengths.prompt()))
                return self.make(tokens, like, shared=shared, differs_for=rejoins)
            case "fresh":
                return self.make(lengths.prompt(side_by_side))
        return self.taking_the_whole_pool()

    def taking_the_whole_pool(self) -> Submit:
        """As far as one request can, and as urgent as any."""
        return Submit(request=self._draw.new_name(), tokens=self.lengths.longest)
