"""What is known of vLLM's own connectors beyond their hooks: sizes, options and stand-ins.

A profile only widens the search. A connector without one is run as its config says.
"""

import dataclasses
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from kvconform.config.environment import TMP
from kvconform.core.setups import STORE_TRIGGERS, EngineSetup
from kvconform.protocols import Bench, Capability
from kvconform_adapters.vllm import cache_specs, cufile, hf3fs, lmcache, mooncake, mori, nixl, seams
from kvconform_adapters.vllm.seams import sources

Extra = Mapping[str, Any]
"""A `kv_connector_extra_config`."""

_QUEUES = "kvconform_adapters.vllm.queues"
LEASE_SECONDS = 30
_OFF_OR_ON = {False: False, True: True}
_A_SERVERS_TIER_BYTES = 8 << 30
_UNSIZED = (
    "vLLM would refuse this config, since cpu_bytes_to_use must be specified; "
    "here each set-up has a size of its own"
)


@dataclass(frozen=True)
class Option:
    """How a neutral set-up key is spelt in `kv_connector_extra_config`."""

    key: str
    spellings: Mapping[Any, Any]
    """The value there for each neutral value to try, the default first."""
    releases: str | None = ""
    """Those of vLLM that are known to read the key. None if it is not for vLLM's code."""
    applies_to: Callable[[EngineSetup], bool] = lambda setup: True
    is_top_level: bool = False
    """Whether it is a key of the `--kv-transfer-config` itself."""


@dataclass(frozen=True)
class Profile:
    sizes: Callable[[EngineSetup], Extra] | None = None
    """Takes the place of a serving-size host tier, which would never fill and might not fit."""
    size_keys: Sequence[str] = ()
    """The keys of the user's config that `sizes` replaces."""
    at_serving_size: Callable[[EngineSetup], Extra] = lambda setup: {}
    """What a `vllm serve` line has in place of `sizes`."""
    options: Mapping[str, Option] = field(default_factory=dict)
    capabilities: Sequence[Capability] = ()
    always: Mapping[str, Any] = field(default_factory=dict)
    """Options that it has no switch for, in some releases or in all."""
    lacks: Sequence[Capability] = ()
    """What its class would otherwise suggest that it has."""
    claims: Sequence[str] = ()
    queue: str | None = None
    """Its `ConnectorQueue`, as `module:Class`. Only the queue suite imports it."""
    defaults: Extra = field(default_factory=dict)
    overwrites: Sequence[str] = ()
    """The keys whose file or folder it overwrites as it starts."""
    object_files: Callable[[EngineSetup], str | None] = lambda setup: None
    """A pattern for the files of which it is known to survive the loss."""
    stand_ins: Callable[[Bench], AbstractContextManager[None]] | None = None
    """The scope in which the connector is built."""
    where_to_find: Callable[[Any], dict[str, Any]] | None = None
    """For a pair whose proxy asks both engines at once, as in `Conventions`."""
    at_shutdown: Callable[..., None] | None = None
    """Wraps `shutdown`, to do what the end of its process would."""
    keeps_state: bool = True
    ranks_can_share_a_process: bool = True
    """They do here. Of an unknown connector it cannot be said: it may keep state in a module."""
    wraps: str | None = None
    """The package that does its work, and that it imports only as it starts."""
    children: str | None = None
    """The key that lists the configs of the connectors within it."""
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()
    """Why `vllm serve` would not take the config, although it runs here."""


def _unless_altered(profile: Profile, extra: Extra) -> Profile:
    """A further key that vLLM reads may change what is stored, where, and what a failed copy
    means. One that it does not read is for the user's own code."""
    others = extra.keys() - {*profile.size_keys, *(o.key for o in profile.options.values())}
    if not (read := sorted(key for key in others if sources.connectors_mention(key, "offload"))):
        return profile
    note = (
        f"the rules on a host tier are off, since {read[0]} may change what is stored; "
        "host_tier under [capabilities] turns them on"
    )
    return Profile(
        profile.sizes,
        profile.size_keys,
        profile.at_serving_size,
        profile.options,
        lacks=profile.lacks,
        overwrites=profile.overwrites,
        ranks_can_share_a_process=False,
        notes=[note],
    )


def _size_key() -> str:
    return str(seams.config_key("cpu_bytes_to_use", ""))


def _offloading_tier_bytes(setup: EngineSetup, extra: Extra) -> int:
    """A release may round each worker's part of a chunk up to a page of memory. If it does not,
    the tier is larger than the set-up says, which no rule holds against it."""
    blocks = int(extra.get("block_size", 0)) // setup.largest_block or setup.blocks_per_chunk
    unit = mmap.PAGESIZE * setup.workers
    return max(1, setup.host_blocks // blocks) * (-(-setup.block_bytes * blocks // unit) * unit)


def _offloading_options(extra: Extra) -> dict[str, Option]:
    """Without those that the user's own keys settle, or rule out."""
    options = {
        "offload_decode": Option(
            "offload_prompt_only",
            {False: True, True: False},
            ">=0.23",
            applies_to=lambda setup: setup.store_trigger == "on_compute",
        ),
        "eviction": Option("eviction_policy", {"lru": "lru", "arc": "arc"}),
        "blocks_per_chunk": Option("blocks_per_chunk", {1: 1, 2: 2, 3: 3}, ">=0.26"),
        "disk_tier": Option(
            "spec_name", {False: "CPUOffloadingSpec", True: "TieringOffloadingSpec"}
        ),
        "sync_load": Option("sync_load_budget_bytes", {False: 0, True: 1 << 20}, ">=0.33"),
        "async_init": Option("async_init", _OFF_OR_ON, ">=0.35"),
        "store_trigger": Option(
            "store_trigger", {trigger: trigger for trigger in STORE_TRIGGERS}, ">=0.36"
        ),
    }
    spills = extra.get("store_trigger") == "on_preemption"
    is_ruled_out = {
        "offload_decode": spills,
        "blocks_per_chunk": "block_size" in extra,  # another way to say the same
        "disk_tier": spills or "spec_name" in extra,
        "store_trigger": not spills and extra.keys() & {"offload_prompt_only", "spec_name"},
    }
    return {name: option for name, option in options.items() if not is_ruled_out.get(name)}


def _offloading_survives_a_failed_load() -> bool:
    if seams.is_among(">=0.34"):
        return True
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
        OffloadingWorkerMetadata,
    )

    return seams.has(OffloadingWorkerMetadata, "failed_jobs", ">=0.34")


def _file_system(extra: Extra) -> Profile:
    options = _offloading_options(extra)
    return Profile(
        options={
            name: options[name] for name in {"offload_decode", "blocks_per_chunk"} & {*options}
        },
        capabilities=("window-only", "engines"),
        lacks=("external-reset",),  # its files are meant to survive a reset
        claims=("keys-isolate-models",),
        defaults={"root_dir": TMP, "gds_max_io_threads": 2},
        overwrites=["root_dir"],
        object_files=lambda setup: "*.bin",
        stand_ins=cufile.embedded,
        keeps_state=False,
        notes=["cuFile is a stand-in over ordinary files, and was not compared with the real one"],
    )


def offloading(extra: Extra) -> Profile:
    if extra.get("spec_name") == "FSOffloadingSpec" and "fs_backend" not in extra:
        return _file_system(extra)
    size_key = _size_key()

    def tiers(setup: EngineSetup, size: int, **disk: Any) -> Extra:
        secondary = {"secondary_tiers": [{"type": "fs", **disk}]} if setup.disk_tier else {}
        return {size_key: size, **secondary}

    def sizes(setup: EngineSetup) -> Extra:
        size = _offloading_tier_bytes(setup, extra)
        return tiers(setup, size, root_dir=TMP, n_read_threads=1, n_write_threads=1)

    capabilities: list[Capability] = ["host-tier", "window-only"]
    capabilities += ["load-failure"] if _offloading_survives_a_failed_load() else []
    # Its secondary tiers are meant to survive a reset.
    lacks: list[Capability] = ["external-reset"] if "secondary_tiers" in extra else []
    lacks += ["state", "match-unit"] if extra.get("store_trigger") == "on_preemption" else []
    profile = Profile(
        sizes,
        [size_key],
        lambda setup: tiers(setup, _A_SERVERS_TIER_BYTES, root_dir="FOLDER"),
        _offloading_options(extra),
        capabilities,
        lacks=lacks,
        claims=("stores-are-reachable", "tail-stored-once"),
        queue=f"{_QUEUES}.offloading:OffloadingQueue",
        object_files=lambda setup: "*.bin" if setup.disk_tier else None,
        keeps_state=False,
    )
    is_unsized = extra and not extra.keys() & {size_key, "spec_module_path"}
    problems = [_UNSIZED] if is_unsized else []
    return dataclasses.replace(_unless_altered(profile, extra), problems=problems)


def simple(extra: Extra) -> Profile:
    size_key = _size_key()

    def sizes(setup: EngineSetup) -> Extra:
        size = (1 + setup.host_blocks) * setup.block_bytes  # with a null block
        # Pages here are too small for O_DIRECT.
        on_disk = {"disk_capacity_bytes": size, "use_page_cache": True}
        path = {} if "disk_path" in extra else {"disk_path": f"{TMP}/kv"}
        return {size_key: size} | (on_disk | path if setup.disk_backend else {})

    profile = Profile(
        sizes=sizes,
        size_keys=[size_key, "cpu_bytes_to_use_per_rank", "num_cpu_blocks", "disk_capacity_bytes"],
        at_serving_size=lambda setup: {"disk_path": "FILE"} if setup.disk_backend else {},
        options={
            "lazy": Option("lazy_offload", _OFF_OR_ON),
            "disk_backend": Option("kv_offload_backend", {False: "cpu", True: "disk"}, ">=0.28"),
        },
        always={"offload_decode": True},
        overwrites=["disk_path"],
        capabilities=("host-tier",),
        claims=("distinct-event-per-store",),
        queue=f"{_QUEUES}.simple:SimpleQueue",
        keeps_state=False,
    )
    return _unless_altered(profile, extra)


def _mooncake(extra: Extra) -> Profile:
    options = {"offload_decode": Option("save_decode_cache", _OFF_OR_ON, ">=0.29")}
    lacks: list[Capability] = ["stages"]  # they would agree on a layout through torch.distributed
    # Before it had the switch, it always stored generated tokens.
    store = Profile(options=options, always={"offload_decode": True}, lacks=lacks)
    if mooncake.has_real_store():
        return dataclasses.replace(store, stand_ins=mooncake.lookup_channel)
    return dataclasses.replace(
        store,
        capabilities=("load-failure", "engines"),
        stand_ins=mooncake.embedded,
        keeps_state=False,
        notes=["Mooncake's store is embedded, since the settings' env has no MOONCAKE_CONFIG_PATH"],
    )


_KV_CHECKSUM = Option("enable_kv_checksum", _OFF_OR_ON, ">=0.36", is_top_level=True)
_A_PAIRS = ("prefill-decode", "load-failure", "window-only")


def _mooncake_transfer(extra: Extra) -> Profile:
    return Profile(
        options={"kv_checksum": _KV_CHECKSUM},
        capabilities=_A_PAIRS,
        lacks=_lacked_by_a_pair(),
        where_to_find=mooncake.where_to_find,
        stand_ins=mooncake.with_a_transfer_engine,
        keeps_state=False,
        notes=["Mooncake's transfer engine and the connector's sockets are embedded"],
    )


def _lacked_by_a_pair() -> list[Capability]:
    """Older releases allocate a state's two parts in ways that the imitation does not follow."""
    return [] if cache_specs.HAS_LAYER_CONFIGS else ["state", "match-unit"]


def _nixl_push(extra: Extra) -> Profile:
    """It refuses these, the block sizes only at its handshake."""
    pull = _nixl(extra)
    options = {name: option for name, option in pull.options.items() if name != "bidirectional"}
    return dataclasses.replace(pull, options=options, lacks=[*pull.lacks, "unequal-blocks"])


def _nixl(extra: Extra) -> Profile:
    return Profile(
        options={
            "bidirectional": Option("bidirectional_kv_xfer", _OFF_OR_ON),
            "host_buffer": Option(
                "kv_buffer_device", {False: "cuda", True: "cpu"}, is_top_level=True
            ),
            "kv_checksum": _KV_CHECKSUM,
        },
        capabilities=(*_A_PAIRS, "appended-token", "unequal-blocks"),
        lacks=_lacked_by_a_pair(),
        claims=("prompt-release",),
        # The search's prompts are too short for the one, and its stalls for the other.
        defaults={"kv_recompute_threshold": 1, "decoder_kv_blocks_ttl": LEASE_SECONDS},
        stand_ins=nixl.embedded,
        keeps_state=False,
    )


def _hf3fs(extra: Extra) -> Profile:
    small = {"hf3fs_file_size": 1 << 22, "hf3fs_client_numjobs": 2}
    return Profile(
        defaults={"hf3fs_storage_path": TMP, "hf3fs_max_device_buffer_count": 16, **small},
        overwrites=["hf3fs_storage_path"],
        stand_ins=hf3fs.embedded,
        keeps_state=False,
        notes=["3FS is an ordinary file, and its metadata server is embedded"],
    )


def _umbp(extra: Extra) -> Profile:
    return Profile(
        capabilities=("load-failure",),
        defaults={"lookup_dir": TMP},
        stand_ins=mori.embedded,
        keeps_state=False,
        notes=["MORI's client is a stand-in, which has not been compared with the real one"],
    )


def _lmcache(extra: Extra) -> Profile:
    """By default it would pin and clear 5 GB for each example."""
    defaults = {"lmcache.max_local_cpu_size": 0.004, "lmcache.chunk_size": 16}
    return Profile(
        defaults=defaults,
        # It keeps one instance for each process, and expects a drafter to have KV of its own.
        lacks=("engines", "drafts"),
        stand_ins=lmcache.with_a_twin_for_its_kernel,
        at_shutdown=lmcache.shut_down,
        ranks_can_share_a_process=False,
        wraps="lmcache",
    )


def _example(extra: Extra) -> Profile:
    return Profile(
        defaults={"shared_storage_path": TMP}, keeps_state="shared_storage_path" in extra
    )


def _prefill_bench(extra: Extra) -> Profile:
    return Profile(defaults={"uncached_prompt_tokens": 1}, always={"no_prefix_caching": True})


def _multi(extra: Extra) -> Profile:
    pair = [{"kv_connector": name} for name in ("OffloadingConnector", "MooncakeStoreConnector")]
    policy = Option("load_policy", {False: None, True: "range_aware"}, ">=0.36")
    return Profile(
        options={"range_aware": policy},
        defaults={"connectors": pair},
        children="connectors",
        keeps_state=False,
    )


def _reference(extra: Extra) -> Profile:
    return Profile(
        sizes=lambda setup: {"host_blocks": setup.host_blocks},
        options={
            "offload_decode": Option("offload_decode", _OFF_OR_ON, None),
            "sync_load": Option("sync_load", _OFF_OR_ON, None),
        },
        capabilities=("host-tier", "window-only", "load-failure", "sync-load-failure"),
        lacks=("context-parallel",),
        keeps_state=False,
    )


# By the names under which vLLM registers them.
_BUILT_IN: dict[str, Callable[[Extra], Profile]] = {
    "OffloadingConnector": offloading,
    "SimpleCPUOffloadConnector": simple,
    "MooncakeStoreConnector": _mooncake,
    **dict.fromkeys(("MooncakeConnector", "MooncakePullConnector"), _mooncake_transfer),
    **dict.fromkeys(("NixlConnector", "NixlPullConnector", "NixlBaseConnector"), _nixl),
    "NixlPushConnector": _nixl_push,
    "HF3FSKVConnector": _hf3fs,
    "UMBPStoreConnector": _umbp,
    "LMCacheConnectorV1": _lmcache,
    "ExampleConnector": _example,
    "PrefillBenchConnector": _prefill_bench,
    "MultiConnector": _multi,
}


def _maker_for(cls: type, names: Sequence[str]) -> Callable[[Extra], Profile] | None:
    if cls.__module__ == "kvconform_adapters.vllm.reference_connector":
        return _reference
    if cls.__module__.partition(".")[0] != "vllm":  # it may reuse a built-in one's name
        return None
    spellings = {seams.new_spelling(name): make for name, make in _BUILT_IN.items()} | _BUILT_IN
    return next((spellings[name] for name in names if name in spellings), None)


def of(cls: type, registered_as: str, extra: Extra) -> Profile:
    """A subclass can do what its parent can. It need not store as much, and may keep state."""
    if make := _maker_for(cls, [registered_as, cls.__name__]):
        return make(extra)
    for ancestor in cls.__mro__[1:]:
        if make := _maker_for(ancestor, [ancestor.__name__]):
            return dataclasses.replace(
                make(extra), claims=(), keeps_state=True, ranks_can_share_a_process=False
            )
    return Profile(ranks_can_share_a_process=False)
