"""What is known of vLLM's own connectors beyond their hooks: sizes, options and stand-ins.

A profile only widens the search. A connector without one is run as its config says.
"""

import dataclasses
import functools
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import vllm

from kvconform.config.environment import TMP
from kvconform.core.setups import EngineSetup
from kvconform.protocols import Bench, Capability
from kvconform_adapters.vllm import cache_specs, compat, hf3fs, lmcache, mooncake, mori, nixl
from kvconform_adapters.vllm.queues import ConnectorQueue, OffloadingQueue, SimpleQueue

Extra = Mapping[str, Any]
"""A `kv_connector_extra_config`."""

SIZE_KEYS = ("cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", "num_cpu_blocks")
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


@dataclass(frozen=True)
class Profile:
    sizes: Callable[[EngineSetup], Extra] | None = None
    """Takes the place of a serving-size host tier, which would never fill and might not fit."""
    options: Mapping[str, Option] = field(default_factory=dict)
    capabilities: Sequence[Capability] = ()
    always: Mapping[str, Any] = field(default_factory=dict)
    """Options that it has no switch for."""
    lacks: Sequence[Capability] = ()
    """What its class would otherwise suggest that it has."""
    claims: Sequence[str] = ()
    queue: type[ConnectorQueue] | None = None
    defaults: Extra = field(default_factory=dict)
    stand_ins: Callable[[Bench], AbstractContextManager[None]] | None = None
    """The scope in which the connector is built."""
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


@functools.cache
def _offloaders_source() -> str:
    root = Path(vllm.__file__).parent
    parts = ("v1/kv_offload", "v1/simple_kv_offload", "distributed/kv_transfer/kv_connector/v1")
    paths = (path for part in parts for path in (root / part).rglob("*.py"))
    return "".join(
        path.read_text("utf-8") for path in paths if "offload" in str(path.relative_to(root))
    )


def _unless_altered(profile: Profile, extra: Extra) -> Profile:
    """A further key that vLLM reads may change what is stored, where, and what a failed copy
    means. One that it does not read is for the user's own code."""
    others = extra.keys() - {*SIZE_KEYS, *(option.key for option in profile.options.values())}
    if not (read := sorted(key for key in others if f'"{key}"' in _offloaders_source())):
        return profile
    note = (
        f"the rules on a host tier are off, since {read[0]} may change what is stored; "
        "host_tier under [capabilities] turns them on"
    )
    return Profile(profile.sizes, profile.options, ranks_can_share_a_process=False, notes=[note])


def offloading(extra: Extra) -> Profile:
    features, alignment = compat.offloading_features(), compat.offloading_chunk_alignment()

    def sizes(setup: EngineSetup) -> Extra:
        blocks = int(extra.get("block_size", 0)) // setup.largest_block or setup.blocks_per_chunk
        unit = mmap.PAGESIZE if setup.disk_tier or "spec_name" in extra else alignment
        if "region-per-rank" in features and not (setup.disk_tier or "secondary_tiers" in extra):
            unit *= setup.workers  # each one's part of a chunk is rounded up on its own
        chunk_bytes = -(-setup.block_bytes * blocks // unit) * unit
        size = {"cpu_bytes_to_use": max(1, setup.host_blocks // blocks) * chunk_bytes}
        disk = {"type": "fs", "root_dir": TMP, "n_read_threads": 1, "n_write_threads": 1}
        return {**size, "secondary_tiers": [disk]} if setup.disk_tier else size

    options = {
        "offload_decode": Option("offload_prompt_only", {False: True, True: False}),
        "eviction": Option("eviction_policy", {"lru": "lru", "arc": "arc"}),
    }
    capabilities: list[Capability] = ["host-tier", "window-only"]
    if "block_size" not in extra:  # another way to say the same
        options["blocks_per_chunk"] = Option("blocks_per_chunk", {1: 1, 2: 2, 3: 3})
    if "spec_name" not in extra:
        specs = {False: "CPUOffloadingSpec", True: "TieringOffloadingSpec"}
        options["disk_tier"] = Option("spec_name", specs)
    if "sync_load" in features:
        options["sync_load"] = Option("sync_load_budget_bytes", {False: 0, True: 1 << 20})
    if "load-failure" in features:
        capabilities.append("load-failure")
    claims = ("stores-are-reachable", "tail-stored-once")
    profile = Profile(
        sizes, options, capabilities, claims=claims, queue=OffloadingQueue, keeps_state=False
    )
    profile = _unless_altered(profile, extra)
    # Its secondary tiers are meant to survive a reset.
    lacks: list[Capability] = ["external-reset"] if "secondary_tiers" in extra else []
    is_unsized = extra and not extra.keys() & {"cpu_bytes_to_use", "spec_module_path"}
    return dataclasses.replace(profile, lacks=lacks, problems=[_UNSIZED] if is_unsized else [])


def simple(extra: Extra) -> Profile:
    profile = Profile(
        # And a null block.
        sizes=lambda setup: {"cpu_bytes_to_use": (1 + setup.host_blocks) * setup.block_bytes},
        options={"lazy": Option("lazy_offload", {False: False, True: True})},
        always={"offload_decode": True},
        capabilities=("host-tier",),
        claims=("distinct-event-per-store",),
        queue=SimpleQueue,
        keeps_state=False,
    )
    return _unless_altered(profile, extra)


def _mooncake(extra: Extra) -> Profile:
    options = {"offload_decode": Option("save_decode_cache", {False: False, True: True})}
    lacks: list[Capability] = ["stages"]  # they would agree on a layout through torch.distributed
    if mooncake.has_real_store():
        return Profile(options=options, lacks=lacks, stand_ins=mooncake.lookup_channel)
    return Profile(
        options=options,
        lacks=lacks,
        capabilities=("load-failure",),
        stand_ins=mooncake.embedded,
        keeps_state=False,
        notes=["Mooncake's store is embedded, since the settings' env has no MOONCAKE_CONFIG_PATH"],
    )


def _mooncake_transfer(extra: Extra) -> Profile:
    return Profile(
        capabilities=("prefill-decode",),
        stand_ins=mooncake.needing_the_transfer_engine,
        ranks_can_share_a_process=False,
    )


def _nixl(extra: Extra) -> Profile:
    # Older releases allocate a state's two parts in ways that the imitation does not follow.
    no_states: list[Capability] = [] if cache_specs.HAS_LAYER_CONFIGS else ["state", "match-unit"]
    return Profile(
        capabilities=("prefill-decode", "load-failure", "window-only"),
        lacks=["drafts", "context-parallel", *no_states],  # it needs a drafter's own KV
        claims=("prompt-release",),
        stand_ins=nixl.embedded,
        keeps_state=False,
    )


def _hf3fs(extra: Extra) -> Profile:
    small = {"hf3fs_file_size": 1 << 22, "hf3fs_client_numjobs": 2}
    return Profile(
        defaults={"hf3fs_storage_path": TMP, "hf3fs_max_device_buffer_count": 16, **small},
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


def _multi(extra: Extra) -> Profile:
    pair = [{"kv_connector": name} for name in ("OffloadingConnector", "MooncakeStoreConnector")]
    return Profile(defaults={"connectors": pair}, children="connectors", keeps_state=False)


def _reference(extra: Extra) -> Profile:
    return Profile(
        sizes=lambda setup: {"host_blocks": setup.host_blocks},
        options={
            "offload_decode": Option("offload_decode", {False: False, True: True}),
            "sync_load": Option("sync_load", {False: False, True: True}),
        },
        capabilities=("host-tier", "window-only", "load-failure", "sync-load-failure"),
        lacks=("context-parallel",),
        keeps_state=False,
    )


# By where the class is defined: an out-of-tree connector may reuse a built-in one's name.
_BUILT_IN = "vllm.distributed.kv_transfer.kv_connector.v1"
_PROFILES: dict[str, Callable[[Extra], Profile]] = {
    f"{_BUILT_IN}.offloading_connector": offloading,
    f"{_BUILT_IN}.simple_cpu_offload_connector": simple,
    f"{_BUILT_IN}.mooncake.store.connector": _mooncake,
    f"{_BUILT_IN}.mooncake_store.connector": _mooncake,
    f"{_BUILT_IN}.mooncake.mooncake_connector": _mooncake_transfer,
    f"{_BUILT_IN}.nixl.connector": _nixl,
    f"{_BUILT_IN}.hf3fs.hf3fs_connector": _hf3fs,
    f"{_BUILT_IN}.umbp.connector": _umbp,
    f"{_BUILT_IN}.lmcache_connector": _lmcache,
    f"{_BUILT_IN}.example_connector": _example,
    f"{_BUILT_IN}.multi_connector": _multi,
    "kvconform_adapters.vllm.reference_connector": _reference,
}


def of(cls: type, extra: Extra) -> Profile:
    """A subclass can do what its parent can. It need not store as much, and may keep state."""
    for ancestor in cls.__mro__:
        if make := _PROFILES.get(ancestor.__module__):
            profile = make(extra)
            if ancestor.__module__ == cls.__module__:
                return profile
            return dataclasses.replace(
                profile, claims=(), keeps_state=True, ranks_can_share_a_process=False
            )
    return Profile(ranks_can_share_a_process=False)
