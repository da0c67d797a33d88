"""The features of an engine's set-up, one row for each.

Capabilities, a failure's conditions, `leave_out`, the keys under `[model]`, probing, the round
trips at start-up and the search's draws are all derived from this table.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvconform.core.setups import GROUP_KINDS, EngineSetup

Keys = dict[str, Any]
Pick = Callable[[Sequence[Any]], Any]
"""Chooses one of some values. Probing and round trips take the first, so it is the plainest."""
_DEFAULTS = EngineSetup().model_dump()
_MOST_DRAFTS = 3


class Trait(enum.Flag):
    NONE = 0
    OPTION = enum.auto()
    """A subject lists the values that it has in `Subject.options`."""
    COMMON = enum.auto()
    """Many deployments have it, so half of the examples do."""
    PROBED = enum.auto()
    """Although it needs no capability, a connector may refuse to start with it."""
    ARCHITECTURE = enum.auto()
    """A model's config decides whether it is on."""
    MODEL_KEY = enum.auto()
    """It is a key under `[model]`, and whoever sets it there says that the subject supports it."""
    DECLARED = enum.auto()
    """Only a subject that declares support gets it, so a bare assertion at start-up is a crash."""
    CHANGES_PAGE_SIZE = enum.auto()
    HAS_INTEGERS = enum.auto()
    """The cache is not all floating-point numbers, so a lossy store cannot be checked."""
    SIMULATOR_ONLY = enum.auto()
    NOT_FOR_A_PAIR = enum.auto()
    NOT_DRAWN = enum.auto()
    """Only a deployment, a case or `[setup]` turns it on."""


@dataclass(frozen=True)
class Feature:
    name: str
    """Its name in `leave_out`. If that is a key of a set-up or a group, it is a condition too."""
    values: Sequence[Any] | Callable[[Keys, Pick], Keys] = (True,)
    """The values of its key, or a function that gives the keys that add it to a set-up."""
    capability: str | None = None
    traits: Trait = Trait.NONE
    requires: Sequence[str] = ()
    excludes: Sequence[str] = ()
    """The features with which it is not run, although the set-up is valid."""
    test: Callable[[Mapping[str, Any]], object] | None = None
    """Whether a set-up has it, if it has no key."""
    request: Mapping[str, Any] | None = None
    """The arguments of `submit` with which its round trip exercises it."""

    def is_on(self, setup: Mapping[str, Any]) -> bool:
        if self.test:
            return bool(self.test(setup))
        if self.name in GROUP_KINDS:
            return self.name in _kinds(setup)
        return bool(value := setup.get(self.name)) and value != _DEFAULTS[self.name]

    def added_to(self, setup: Keys, pick: Pick, options: Mapping[str, Sequence[Any]]) -> Keys:
        """The set-up with this feature and those that it requires. The result may be invalid."""
        setup = {"groups": [{"block_size": _DEFAULTS["groups"][0]["block_size"]}]} | setup
        for required in (FEATURES[name] for name in self.requires):
            setup = setup if required.is_on(setup) else required.added_to(setup, pick, options)
        if callable(self.values):
            return setup | self.values(setup, pick)
        values = options.get(self.name, ())[1:] if Trait.OPTION in self.traits else self.values
        return setup | {self.name: pick(values)} if values else setup


def _kinds(setup: Mapping[str, Any]) -> set[str]:
    groups = setup.get("groups") or [{}]
    return {next((kind for kind in GROUP_KINDS if group.get(kind)), "full") for group in groups}


def _block(setup: Keys) -> int:
    return int(max(group["block_size"] for group in setup["groups"]))


def _with_group(setup: Keys, **group: Any) -> Keys:
    return {"groups": [*setup["groups"], {"block_size": _block(setup)} | group]}


def _window(setup: Keys, pick: Pick) -> Keys:
    size = pick([_block(setup), *(n for n in (4, 4, 8) if n < _block(setup))])
    window = pick((size + 1, 2 * size, size, size + 2, 3 * size))
    return _with_group(setup, block_size=size, window=window)


def _without_full_attention(setup: Keys, pick: Pick) -> Keys:
    groups = setup["groups"][1:] or _window(setup, pick)["groups"][1:]
    return {"groups": groups}


def _state(setup: Keys, pick: Pick) -> Keys:
    """vLLM gives all groups of a Mamba hybrid one block size, whose end a step must reach."""
    setup = setup | {"groups": [group | {"block_size": _block(setup)} for group in setup["groups"]]}
    budget = max(setup.get("token_budget", _DEFAULTS["token_budget"]), _block(setup) + _MOST_DRAFTS)
    return _with_group(setup, state=True) | {"token_budget": budget}


def _chunk_limit(setup: Keys, pick: Pick) -> Keys:
    """With Mamba states, a chunk must have room for a block and the speculative tokens."""
    least = setup.get("draft_tokens", 0) if "state" in _kinds(setup) else 0
    return {"chunk_limit": _block(setup) + max(least, pick((3, 1, 0)))}


def _with_state_blocks_divided(setup: Keys, divisor: int) -> Keys:
    size = max(1, _block(setup) // divisor)
    return {"groups": [g | {"block_size": size} if g.get("state") else g for g in setup["groups"]]}


def _has_small_states(setup: Mapping[str, Any]) -> bool:
    sizes = [(group.get("state"), group.get("block_size", 4)) for group in setup.get("groups", ())]
    return any(is_state and size < max(n for _, n in sizes) for is_state, size in sizes)


def _context_parallel(setup: Keys, pick: Pick) -> Keys:
    """Attention blocks are shared out among the ranks, and Mamba states are not."""
    return {"context_parallel": True} | _with_state_blocks_divided(setup, setup["ranks"])


def _unequal_pages(setup: Keys, pick: Pick) -> Keys:
    """A group with smaller heads, whose pages vLLM either packs or pads."""
    head_size, is_packed = pick(((8, True), (16, False)))
    smaller = _with_group(setup, window=2 * _block(setup), head_size=head_size)
    return smaller | {"head_size": 24} | ({"block_major": True} if is_packed else {})


def _stages(setup: Keys, pick: Pick) -> Keys:
    """With layers that they cannot share equally."""
    stages = pick((2, 3))
    return {"stages": stages, "layers": stages + 1}


def _option(name: str, traits: Trait = Trait.NONE, **more: Any) -> Feature:
    return Feature(name, traits=Trait.OPTION | traits, **more)


_LAYOUT = Trait.ARCHITECTURE | Trait.DECLARED
_OTHER_PAGES = Trait.MODEL_KEY | Trait.DECLARED | Trait.CHANGES_PAGE_SIZE
_NOT_RESHARDED = (
    "state",
    "circular",
    "kernel_block_size",
    "head_replicas",
    "unequal-pages",
    "block_major",
)
_ROWS = (
    # The scheduler.
    Feature("on_load_failure", ["fail"], traits=Trait.PROBED | Trait.COMMON),
    Feature("async_scheduling", traits=Trait.PROBED | Trait.COMMON),
    Feature("priority", traits=Trait.PROBED),
    Feature("chunk_limit", _chunk_limit),
    Feature("prefill_engine", [{"async_scheduling": True}], traits=Trait.NOT_DRAWN),
    # The cache groups.
    Feature("window", _window, traits=Trait.COMMON),
    Feature(
        "hybrid",
        lambda setup, pick: _with_group(setup, window=pick((512, 5, 8, 12))),
        "hybrid",
        _LAYOUT,
        test=lambda setup: len(setup.get("groups", ())) > 1,
    ),
    Feature(
        "window-only",
        _without_full_attention,
        "window-only",
        Trait.ARCHITECTURE,
        test=lambda setup: _kinds(setup).isdisjoint({"full", "state"}),
    ),
    Feature("state", _state, "state", Trait.ARCHITECTURE),
    Feature(
        "small-states",
        lambda setup, pick: _with_state_blocks_divided(setup, 2),
        "small-states",
        Trait.ARCHITECTURE,
        requires=["state"],
        test=_has_small_states,
    ),
    Feature(
        "match_unit",
        lambda setup, pick: {"match_unit": _block(setup) // 2},
        "match-unit",
        requires=["state"],
        excludes=["window"],
    ),
    Feature(
        "attention_chunk",
        lambda setup, pick: _with_group(setup, attention_chunk=_block(setup) * pick((2, 1, 3))),
        "chunked-local",
        _LAYOUT,
    ),
    Feature(
        "circular",
        lambda setup, pick: _with_group(setup, circular=True),
        "circular",
        Trait.ARCHITECTURE,
    ),
    # The pages.
    Feature("kv_heads", [2]),
    Feature(
        "mla",
        lambda setup, pick: {"mla": True, "kv_heads": 1},
        "mla",
        Trait.ARCHITECTURE | Trait.CHANGES_PAGE_SIZE,
    ),
    Feature(
        "hybrid-mla",
        lambda setup, pick: _window(setup, pick) if _kinds(setup) == {"full"} else {},
        "hybrid-mla",
        Trait.ARCHITECTURE | Trait.CHANGES_PAGE_SIZE,
        requires=["mla"],
        test=lambda setup: setup.get("mla") and _kinds(setup) != {"full"},
    ),
    Feature(
        "indexer_bytes",
        [24],
        "indexer",
        _OTHER_PAGES | Trait.ARCHITECTURE | Trait.HAS_INTEGERS,
        requires=["mla"],
    ),
    Feature("quantised", capability="quantised", traits=_OTHER_PAGES | Trait.HAS_INTEGERS),
    Feature("cache_dtype", ["fp8"], "cache-dtype", _OTHER_PAGES | Trait.HAS_INTEGERS),
    Feature(
        "block_major",
        capability="block-major",
        traits=_OTHER_PAGES,
        excludes=["kernel_block_size", "stages"],
    ),
    Feature(
        "unequal-pages",
        _unequal_pages,
        "unequal-pages",
        _LAYOUT | Trait.CHANGES_PAGE_SIZE,
        excludes=["kernel_block_size"],
        test=lambda setup: any(group.get("head_size") for group in setup.get("groups", ())),
    ),
    Feature(
        "kernel_block_size",
        lambda setup, pick: {
            "kernel_block_size": min(group["block_size"] for group in setup["groups"]) // 2
        },
        "kernel-blocks",
        _OTHER_PAGES,
    ),
    # The rest of the model.
    Feature("multimodal", capability="multimodal", traits=Trait.MODEL_KEY, request={"image": "x"}),
    # The output is long enough for speculative tokens to be rejected across a block's end.
    Feature("draft_tokens", [_MOST_DRAFTS, 1, 2], "drafts", request={"max_tokens": 12}),
    Feature("multi_module_draft", requires=["draft_tokens"], request={"max_tokens": 12}),
    Feature(
        "drafter_kv",
        requires=["draft_tokens"],
        excludes=["kv_checksum", "indexer_bytes", "v1_runner"],
        request={"max_tokens": 12},
    ),
    # Parallelism.
    Feature("ranks", [2], "ranks", Trait.MODEL_KEY | Trait.SIMULATOR_ONLY),
    Feature(
        "head_replicas",
        lambda setup, pick: {"head_replicas": 2, "kv_heads": 1},
        requires=["ranks"],
    ),
    Feature("context_parallel", _context_parallel, "context-parallel", requires=["ranks", "mla"]),
    Feature(
        "stages",
        _stages,
        "stages",
        Trait.MODEL_KEY | Trait.DECLARED | Trait.SIMULATOR_ONLY | Trait.NOT_FOR_A_PAIR,
    ),
    Feature("engines", [2], "engines", Trait.SIMULATOR_ONLY | Trait.NOT_FOR_A_PAIR),
    Feature("second_engine", ["model", "dtype", "parallelism"], requires=["engines"]),
    Feature(
        "thread_switches",
        lambda setup, pick: {"thread_switches": [pick(range(1, 17)) for _ in range(5)]},
        "thread-switches",
        Trait.SIMULATOR_ONLY | Trait.COMMON,
    ),
    # A pair and its proxy.
    Feature(
        "prefill_block_size",
        lambda setup, pick: {"prefill_block_size": int(_block(setup) * pick((2, 0.5)))},
        "unequal-blocks",
        excludes=["kernel_block_size", "context_parallel", "unequal-pages", "block_major"],
    ),
    Feature("decoders", [2], "prefill-decode"),
    Feature("appends_first_token", capability="appended-token"),
    Feature("reused_ids", capability="prefill-decode"),
    # Options of vLLM's engine and model runner.
    _option("no_prefix_caching", Trait.NOT_DRAWN),
    _option("no_chunked_prefill", Trait.NOT_DRAWN),
    _option("retention", Trait.COMMON),
    _option("full_graphs", Trait.COMMON),
    _option("v1_runner"),
    _option("head_major", requires=["kv_heads"]),  # with one head, all layouts of a page are equal
    # Options of the connector.
    _option("blocks_per_chunk"),
    _option("offload_decode", Trait.COMMON),
    _option("eviction"),
    _option("store_trigger", excludes=["state", "disk_tier"]),
    _option("lazy"),
    _option("sync_load"),
    _option("disk_tier"),
    _option("disk_backend"),
    _option("async_init"),
    _option("range_aware"),
    _option("bidirectional"),
    _option("host_buffer"),
    _option("kv_checksum", excludes=["v1_runner"]),
    _option("single_decoder", requires=["ranks"], excludes=_NOT_RESHARDED),
    _option("single_prefiller", requires=["ranks"], excludes=[*_NOT_RESHARDED, "single_decoder"]),
)
FEATURES = {feature.name: feature for feature in _ROWS}
CONDITIONS = tuple(feature.name for feature in _ROWS if not feature.test)


def having(trait: Trait) -> list[Feature]:
    return [feature for feature in _ROWS if trait in feature.traits]


def capabilities_with(trait: Trait) -> set[str]:
    return {feature.capability for feature in having(trait) if feature.capability}


OPTIONS = tuple(feature.name for feature in having(Trait.OPTION))


def names_in(setup: Mapping[str, Any]) -> set[str]:
    return {name for name, feature in FEATURES.items() if feature.is_on(setup)}


def features_of(setup: Mapping[str, Any]) -> frozenset[str]:
    """Those that are conditions of a failure."""
    return frozenset(name for name in CONDITIONS if FEATURES[name].is_on(setup))


def capabilities_for(setup: EngineSetup) -> set[str]:
    """The capabilities without which a subject cannot run the set-up."""
    keys = setup.model_dump()
    return {feature.capability for feature in _ROWS if feature.capability and feature.is_on(keys)}


def conflicts_in(setup: EngineSetup) -> Iterator[str]:
    present = names_in(setup.model_dump())
    for name in sorted(present):
        for other in sorted(present.intersection(FEATURES[name].excludes)):
            yield f"{name} does not go with {other}"


def setup_without(setup: Keys, conditions: Iterable[str]) -> Keys:
    """The set-up without these keys, and without the features that require them."""
    dropped = {*conditions}
    dropped |= {feature.name for feature in _ROWS if dropped.intersection(feature.requires)}
    groups = [{k: v for k, v in g.items() if k not in dropped} for g in setup.get("groups", ())]
    if "groups" in dropped and groups:  # the least usual one stays
        groups = [max(groups, key=len)]
    kept = {key: value for key, value in setup.items() if key not in dropped}
    return kept | {"groups": groups} if groups else kept
