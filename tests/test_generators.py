"""The search is general: it reaches every situation, pair of features and action at an event."""

import itertools
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

import kvconform
from kvconform.cases import actions
from kvconform.core.features import FEATURES, OPTIONS, Trait, capabilities_for, features_of
from kvconform.core.setups import EngineSetup
from kvconform.core.space import Space
from kvconform.coverage import constants
from kvconform.coverage.events import Event
from kvconform.coverage.situations import SITUATIONS
from kvconform.harness.drivers.engine import EngineDriver
from kvconform.protocols import CAPABILITIES
from kvconform.search.fuzzer import Fuzzer
from kvconform.search.generators import GENERATORS
from kvconform.search.generators.generator import Explored, SeededSource
from kvconform.search.generators.lengths import Lengths
from kvconform_reference.faulty import VARIANTS

SIZES = """groups max_model_len spare_blocks host_blocks token_budget max_running layers head_size
    dtype"""
OTHER_VALUES = {"eviction": "arc", "store_trigger": "on_preemption", "blocks_per_chunk": 2}


def generator_of(explored=None, seed=0, **space):
    options = {key: (getattr(EngineSetup(), key), OTHER_VALUES.get(key, True)) for key in OPTIONS}
    subject = SimpleNamespace(
        capabilities=CAPABILITIES, vllm_version="0.36.0", options=options, space=Space(**space)
    )
    return GENERATORS["lifecycle"](SeededSource(seed), subject, explored)


def setups_of(examples, fails=lambda setup: False, **space):
    explored = Explored()
    for seed in range(examples):
        setup = generator_of(explored, seed, **space).setup()
        explored.count(setup, fails(setup))
        yield setup


def search(interpreter, suite, seed, examples, until=lambda outcome: False):
    fuzzer, outcomes = Fuzzer(interpreter, suite, seed), []
    fuzzer.run(lambda o: outcomes.append(o) or not (until(o) or len(outcomes) == examples))
    return fuzzer.explored, outcomes


def test_each_key_of_a_setup_is_a_feature_or_a_size():
    assert set(EngineSetup.model_fields) - set(FEATURES) == set(SIZES.split())


@pytest.mark.parametrize("feature", FEATURES.values(), ids=list(FEATURES))
def test_a_row_turns_its_feature_on_in_a_valid_setup(feature):
    keys = feature.added_to({}, lambda values: values[0], generator_of().subject.options)
    assert feature.is_on(keys)
    assert not feature.is_on({})
    assert feature.capability in {None, *capabilities_for(EngineSetup(**keys))}


def test_a_search_covers_nearly_all_the_pairs_of_features_that_a_far_longer_one_does():
    pairs = [{*itertools.combinations(sorted(features_of(s)), 2)} for s in setups_of(1500)]
    assert len(set().union(*pairs[:400])) > 0.95 * len(set().union(*pairs))


def test_a_feature_that_always_fails_is_drawn_far_less():
    assert Trait.COMMON in FEATURES["window"].traits
    has_a_window = FEATURES["window"].is_on
    assert 0 < sum(map(has_a_window, setups_of(300, fails=has_a_window))) < 90


def test_pinned_keys_are_in_every_setup_and_left_out_features_in_none():
    pinned = {"groups": [{"block_size": 8}], "priority": True, "host_blocks": 7}
    for setup in setups_of(100, pinned=pinned, left_out=frozenset({"mla"})):
        assert setup | pinned == setup
        assert features_of(setup).isdisjoint({"mla", "indexer_bytes"})


def test_lengths_are_often_at_a_boundary_and_may_be_anywhere():
    setup = EngineSetup(groups=[{"block_size": 12}], max_model_len=96, token_budget=96)
    lengths = Lengths(generator_of(), setup, None)
    ends = Counter(lengths.prompt() % 12 for _ in range(500))
    assert ends[11] + ends[0] + ends[1] > ends.total() / 2
    assert len(ends) == 12


SOURCE = b"""
LIMIT = 1 << 7
class Store:
    TTL = 90.0
    def put(self, rows):
        '''At most 33.'''
        self.db.execute("DELETE FROM kv LIMIT 16")
        if len(rows) > LIMIT:
            raise ValueError("over 44")
        return self.TTL
"""


@pytest.mark.parametrize(
    ("lines", "numbers"), [(None, {16, 90, 128}), ({8}, {128}), ({6, 9, 10}, {90}), ({2}, {128})]
)
def test_constants_come_from_code_and_from_the_names_in_aimed_lines(lines, numbers):
    assert constants.in_source(SOURCE, lines) == numbers


def test_every_situation_has_a_floor_and_the_reference_holds_every_rule(interpreter):
    """The reference defers no lookup. Restarts are costly, and so get half the floor."""
    _, outcomes = search(interpreter(), "lifecycle", seed=0, examples=200)
    reached = Counter(situation for outcome in outcomes for situation in outcome.reached)
    floors = dict.fromkeys(SITUATIONS, 12) | {"a load after a restart": 6}
    assert [name for name in SITUATIONS if reached[name] < floors[name]] == ["a deferred lookup"]
    for suite in ("stores", "queue", "ring"):
        outcomes += search(interpreter(), suite, seed=0, examples=30)[1]
    assert {(*o.violations, o.inconclusive, o.refusal) for o in outcomes} == {(None, None)}


def test_a_new_action_meets_every_event_with_no_further_code(interpreter, monkeypatch):
    class Hiccup(actions.Action):
        name = "hiccup"
        twice: bool = False

    # Without the other faults, a short search has time for all the pairs.
    names = "submit", "step", "reset", "hold", "release"
    kept = {name: actions.SUITES["lifecycle"].actions[name] for name in names}
    vocabulary = actions.SUITES["lifecycle"]._replace(actions=kept | {"hiccup": Hiccup})
    monkeypatch.setitem(actions.SUITES, "lifecycle", vocabulary)
    monkeypatch.setattr(EngineDriver, "hiccup", lambda self, action: None, raising=False)
    explored, _ = search(interpreter(), "lifecycle", seed=0, examples=200)
    met = {event for event, variant in explored.actions_at_events if variant.startswith("hiccup")}
    assert set(get_args(Event)) - met == {"deferred", "load_failed"}  # which cannot happen here


KNOWN_MISSES = {
    "ignores-local-hits": pytest.mark.xfail(
        reason="it needs a GPU hit while another request evicts from a tier with exact room"
    )
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=KNOWN_MISSES.get(name, ()))
        for name, variant in VARIANTS.items()
        if variant.device == "sim"
    ],
)
def test_the_search_finds_each_faulty_variant_on_one_of_three_seeds(interpreter, name):
    _, rule, suite, _ = VARIANTS[name]

    def breaks_it(outcome):
        return rule in [violation.rule for violation in outcome.violations]

    faulty = interpreter(f"reference:{name}")
    assert any(breaks_it(search(faulty, suite, seed, 700, breaks_it)[1][-1]) for seed in range(3))


@pytest.mark.parametrize("key", ["quantised", "head_major", "single_decoder", "full_graphs"])
def test_a_feature_is_named_only_by_its_key_and_its_row(key):
    """And by the rules that it bears on."""
    package = Path(kvconform.__file__).parent
    files = (path for path in package.rglob("*.py") if "rules" not in path.parts)
    assert {path.name for path in files if key in path.read_text()} == {"setups.py", "features.py"}
