"""A rare layout gets a few dozen examples in a run, so they must meet what is particular to it."""

from types import SimpleNamespace

import pytest

from kvconform.core.setups import EngineSetup
from kvconform.core.space import Space
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import SeededSource


def generator_of(suite, *capabilities, **fixed):
    subject = SimpleNamespace(capabilities=capabilities, options={}, space=Space(fixed=fixed))
    return GENERATORS[suite](SeededSource(0), subject)


def tiers_of_pipelines(generator):
    setups = [EngineSetup.model_validate(generator.whole_setup()) for _ in range(2000)]
    return [setup.host_blocks for setup in setups if setup.stages > 1]


@pytest.mark.parametrize("suite", ["lifecycle", "stores"])
def test_a_pipeline_often_has_a_tier_that_fills_and_sometimes_a_large_one(suite):
    tiers = tiers_of_pipelines(generator_of(suite, "stages", "host-tier"))
    assert tiers.count(4) > len(tiers) / 3
    assert max(tiers) >= 512


def test_a_pipeline_keeps_a_tier_whose_size_is_fixed():
    generator = generator_of("stores", "stages", "host-tier", host_blocks=64)
    assert set(tiers_of_pipelines(generator)) == {64}


def test_prompts_often_end_with_an_attention_chunk_and_may_end_anywhere():
    setup = EngineSetup(groups=[{"block_size": 4, "attention_chunk": 12}], max_model_len=48)
    generator = generator_of("lifecycle")
    ends = [generator.prompt_length(setup) % 12 for _ in range(500)]
    assert ends.count(0) > len(ends) / 5
    assert set(ends) == set(range(12))
