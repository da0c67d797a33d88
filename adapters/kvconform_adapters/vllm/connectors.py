"""Makes a subject of a connector. One with a profile also has its options varied."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, supports_hma

from kvconform.errors import UsageError
from kvconform.model import page_bytes
from kvconform.protocols import Bench, Capability, Subject
from kvconform.setups import LAYERS_PER_GROUP, EngineSetup, Group, QueueSetup
from kvconform_adapters.vllm import compat, mooncake, platform
from kvconform_adapters.vllm.config import model_config, vllm_config
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.queues import ConnectorQueue, OffloadingQueue, SimpleQueue


@dataclass(frozen=True)
class Option:
    """How a neutral set-up key is spelt in `kv_connector_extra_config`."""

    key: str
    spellings: Mapping[Any, Any]
    """The value there for each neutral value to try, the default first."""


@dataclass(frozen=True)
class Profile:
    """What is known of a connector beyond its hooks."""

    host_bytes: Callable[[EngineSetup], int] | None = None
    options: Mapping[str, Option] = field(default_factory=dict)
    capabilities: Sequence[Capability] = ()
    claims: Sequence[str] = ()
    queue: type[ConnectorQueue] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    services: Callable[[Bench], AbstractContextManager[None]] | None = None
    """The scope in which the connector is built, if it needs a stand-in for a remote store."""


def _block_bytes(setup: EngineSetup) -> int:
    return page_bytes(setup.largest_block) * LAYERS_PER_GROUP


def offloading_profile() -> Profile:
    features, alignment = compat.offloading_features(), compat.offloading_chunk_alignment()

    def host_bytes(setup: EngineSetup) -> int:
        chunk_bytes = -(-_block_bytes(setup) * setup.blocks_per_chunk // alignment) * alignment
        return max(1, setup.host_blocks // setup.blocks_per_chunk) * chunk_bytes

    options = {
        "blocks_per_chunk": Option("blocks_per_chunk", {1: 1, 2: 2, 3: 3}),
        "offload_decode": Option("offload_prompt_only", {False: True, True: False}),
        "eviction": Option("eviction_policy", {"lru": "lru", "arc": "arc"}),
    }
    capabilities: list[Capability] = ["host-tier", "window-only"]
    if "sync_load" in features:
        options["sync_load"] = Option("sync_load_budget_bytes", {False: 0, True: 1 << 20})
    if "load-failure" in features:
        capabilities.append("load-failure")
    claims = ("stores-are-reachable", "tail-stored-once")
    return Profile(host_bytes, options, capabilities, claims, OffloadingQueue)


def simple_profile() -> Profile:
    return Profile(
        host_bytes=lambda setup: (1 + setup.host_blocks) * _block_bytes(setup),  # and a null block
        options={"lazy": Option("lazy_offload", {False: False, True: True})},
        capabilities=("host-tier",),
        claims=("distinct-event-per-store",),
        queue=SimpleQueue,
    )


def mooncake_profile() -> Profile:
    return Profile(
        options={"offload_decode": Option("save_decode_cache", {False: False, True: True})},
        capabilities=("load-failure",),
        services=mooncake.embedded,
    )


# By where the class is defined: an out-of-tree connector may reuse a built-in one's name.
_BUILT_IN = "vllm.distributed.kv_transfer.kv_connector.v1"
_PROFILES = {
    f"{_BUILT_IN}.offloading_connector": offloading_profile,
    f"{_BUILT_IN}.simple_cpu_offload_connector": simple_profile,
    f"{_BUILT_IN}.mooncake.store.connector": mooncake_profile,
    f"{_BUILT_IN}.mooncake_store.connector": mooncake_profile,
}
_SIZE_KEYS = ("cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", "num_cpu_blocks")


def _connector_class(transfer: dict[str, Any]) -> Any:
    try:
        return KVConnectorFactory.get_connector_class(KVTransferConfig(**transfer))
    except Exception as error:
        name = transfer["kv_connector"]
        raise UsageError(
            f"cannot load the connector {name}: {type(error).__name__}: {error}"
        ) from None


def connector_subject(
    name: str, given: dict[str, Any], version: str, profile: Profile | None = None
) -> Subject:
    compat.prepare()
    model_config(EngineSetup().max_model_len)  # its imports are better done outside an example
    transfer: dict[str, Any] = {"kv_connector": name, "kv_role": "kv_both"} | given
    cls = _connector_class(transfer)
    profile = profile or _PROFILES.get(cls.__module__, Profile)()
    platform.claim_cuda()
    extra = dict(transfer.get("kv_connector_extra_config") or {})
    if profile.host_bytes:  # a serving-size tier would never fill, and might not fit
        extra = {key: value for key, value in extra.items() if key not in _SIZE_KEYS}

    options: dict[str, Sequence[Any]] = {"retention": (False, True)} if compat.HAS_RETENTION else {}
    for key, option in profile.options.items():
        options[key] = tuple(option.spellings)
        if option.key in extra:  # the user's own value stays as it is
            chosen = [k for k, v in option.spellings.items() if v == extra[option.key]]
            options[key] = chosen[:1] or [_unlisted(key, extra[option.key])]

    capabilities = set(profile.capabilities)
    if extra.keys() - {option.key for option in profile.options.values()}:
        capabilities.discard("host-tier")  # other settings may change what is stored, and where
    if supports_hma(cls):
        capabilities.add("hybrid")
    if cls.reset_cache is not KVConnectorBase_V1.reset_cache:
        capabilities.add("external-reset")

    def engine(setup: EngineSetup, bench: Bench) -> VllmEngine:
        varied = {
            option.key: option.spellings.get(getattr(setup, key), getattr(setup, key))
            for key, option in profile.options.items()
        }
        if profile.host_bytes:
            varied["cpu_bytes_to_use"] = profile.host_bytes(setup)
        settings = transfer | {"kv_connector_extra_config": {**profile.extra, **varied, **extra}}
        config = vllm_config(setup, settings, "hybrid" in capabilities, bench.device.torch_device)
        with profile.services(bench) if profile.services else nullcontext():
            return VllmEngine(config, setup, bench)

    def queue(setup: QueueSetup, bench: Bench) -> Any:
        assert profile.queue
        shortest = max(8, setup.block_size)
        engine_setup = EngineSetup(
            groups=(Group(block_size=setup.block_size),),
            max_model_len=shortest,
            spare_blocks=setup.device_blocks,
            host_blocks=setup.host_blocks,
        )
        return profile.queue(engine(engine_setup, bench), bench)

    has_queue = "host-tier" in capabilities and options.get("blocks_per_chunk", [1])[0] == 1
    return Subject(
        name=f"vllm:{name}",
        engine=engine,
        queue=queue if has_queue else None,
        capabilities=capabilities,
        options=options,
        claims=profile.claims,
        keeps_state="host-tier" not in capabilities and not profile.services,
        vllm_version=version,
    )


def _unlisted(key: str, value: Any) -> Any:
    """The neutral value for one of the user's own that the search would not have tried."""
    if key == "eviction":
        return "arc"  # any policy but LRU is treated alike
    return value if key == "blocks_per_chunk" else bool(value)
