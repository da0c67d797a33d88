"""Draws lengths at the boundaries of a set-up, where most off-by-one bugs are."""

from functools import cached_property
from typing import Any

from kvconform.core.setups import EngineSetup
from kvconform.search.generators.generator import Generator

_AROUND = (1, 0, -1, 1)  # a hit leaves one token to compute, so most begin one past a boundary


class Lengths:
    def __init__(self, generator: Generator[Any], setup: EngineSetup, constant: int | None) -> None:
        """`constant` is a number from the connector's source, which may count tokens or blocks."""
        self._draw, self._setup, self._constant = generator, setup, constant
        self.longest = setup.max_model_len - 1
        self.host_segments = setup.host_blocks // setup.blocks_for(setup.alignment)
        device_segments = (setup.device_blocks - 1) // setup.blocks_for(setup.alignment)
        self.device_tokens = device_segments * setup.alignment
        units = [
            setup.alignment,
            setup.match_unit,
            setup.longest_chunk,
            generator.subject.space.span,
            self.host_segments * setup.alignment,
            *(n for g in setup.groups for n in (g.block_size, g.window, g.attention_chunk)),
            constant,
        ]
        self._units = [unit for unit in units if unit]

    @cached_property
    def _has_long_outputs(self) -> bool:
        """Each token is a step, so they are for where output is stored or may fill the pool."""
        return self._draw.chance(
            2 if self._setup.offload_decode or not self._setup.spare_blocks else 6
        )

    def up_to(self, longest: int, shortest: int = 1) -> int:
        """Mostly at or next to a multiple of one of the set-up's units."""
        draw, tokens = self._draw, self._draw.rng.integer(min(shortest, longest), longest)
        if (units := [unit for unit in self._units if unit < longest]) and not draw.chance(4):
            unit = draw.pick(units)
            tokens = min(-(-tokens // unit), (longest - 1) // unit) * unit + draw.pick(_AROUND)
        return max(1, min(shortest, longest), tokens)

    def prompt(self, side_by_side: int = 1) -> int:
        """Often so many of them just fit the GPU's pool, and so outgrow it as they decode."""
        draw, size = self._draw, self._setup.largest_block
        if self._constant and not draw.chance(3):
            tokens = (self._constant + draw.pick(_AROUND)) * size + 1
            return min(self.longest, tokens)
        share = min(self.longest, max(self.device_tokens // side_by_side, 2 * size))
        if self.host_segments > 1 and draw.chance(2):
            share = min(share, self.host_segments * self._setup.alignment + 1)
        if side_by_side > 1 and draw.chance(2):
            return self.up_to(share, share - size)
        return self.up_to(share, 1 if draw.chance(6) else self._setup.alignment + 1)

    def output(self, prompt: int = 0) -> int:
        """A few tokens, or as many as reach one of the next boundaries."""
        draw, size = self._draw, self._setup.alignment
        if draw.chance(2) or not self._has_long_outputs:
            return draw.pick((1, 2, 3, 4))
        end = (prompt // size + draw.pick((1, 1, 2, 3))) * size + draw.pick((1, 0, 2))
        return max(1, min(end - prompt, 20))

    def filling_the_host_tier(self, kept_tokens: int) -> list[int]:
        """Prompts that leave just room for so many tokens, for fewer, or for none."""
        whole = kept_tokens // self._setup.alignment
        kept = self._draw.pick((whole, whole - 1, whole, 1, 0))
        return self._setup.prompts_that_fill(self.host_segments - max(0, kept))
