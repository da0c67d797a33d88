"""Adds features to an engine's set-up, so that a search covers each pair of them alike."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from kvconform.core.features import (
    FEATURES,
    Feature,
    Keys,
    Trait,
    capabilities_for,
    conflicts_in,
    features_of,
    having,
    names_in,
)
from kvconform.core.setups import EngineSetup
from kvconform.search.generators.generator import Generator

_TRIES_FOR_A_FEATURE = 2


class FeatureDraw:
    def __init__(self, generator: Generator[Any], setup: Keys, fixed: Keys) -> None:
        self._draw, self._subject = generator, generator.subject
        self._fixed, self.setup = fixed, setup | fixed
        self._present = names_in(self.setup)

    def _is_available(self, feature: Feature) -> bool:
        subject = self._subject
        if feature.name in {*self._present, *self._fixed, *subject.space.left_out}:
            return False
        if Trait.NOT_DRAWN in feature.traits:
            return False
        if Trait.OPTION in feature.traits:
            return len(subject.options.get(feature.name, ())) > 1
        return feature.capability in (None, *subject.capabilities)

    def _is_supported(self, keys: Keys) -> bool:
        space = self._subject.space
        try:
            setup = EngineSetup(**keys)
        except ValidationError:
            return False
        sizes = {group.block_size for group in setup.groups}
        return (
            capabilities_for(setup) <= set(self._subject.capabilities)
            and sizes <= set(space.block_sizes or sizes)
            and space.left_out.isdisjoint(features_of(keys))
            and not any(conflicts_in(setup))
        )

    def adopt(self, keys: Keys, wanted: set[str]) -> bool:
        """Unless the subject, the settings or the features so far rule those keys out."""
        keys = keys | self._fixed
        if wanted <= (present := names_in(keys)) and self._is_supported(keys):
            self.setup, self._present = keys, present
        return self.setup is keys

    def _add(self, feature: Feature) -> bool:
        """A feature with which examples mostly fail is drawn less, or its bug would mask others."""
        pick, options, explored = self._draw.pick, self._subject.options, self._draw.explored
        failed = explored.failed_with_feature[feature.name]
        if failed and self._draw.rng.integer(0, explored.with_feature[feature.name] + 4) < failed:
            return False
        tries = (feature.added_to(self.setup, pick, options) for _ in range(_TRIES_FOR_A_FEATURE))
        return any(self.adopt(keys, {*self._present, feature.name}) for keys in tries)

    def _times_covered(self, feature: Feature) -> float:
        """How often the rarest pair that it would bring has run."""
        pairs = self._draw.explored.feature_pairs
        return min(pairs[feature.name, other] for other in (feature.name, *self._present))

    def add_features(self, favoured: Sequence[str], wanted: int) -> None:
        """Half of the `favoured` and of the common ones, and then so many others."""
        draw, available = self._draw, list(filter(self._is_available, FEATURES.values()))
        others = [feature for feature in available if Trait.COMMON not in feature.traits]
        first = [FEATURES[name] for name in favoured] + having(Trait.COMMON)
        for feature in first:
            if self._is_available(feature) and draw.chance(2):
                self._add(feature)
        while wanted and others:
            others.remove(feature := draw.pick_a_rare(others, self._times_covered))
            wanted -= feature.name not in self._present and self._add(feature)
