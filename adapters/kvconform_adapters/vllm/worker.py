"""What vLLM's own worker and our imitation of it both need, as one rank of an engine."""

import copy
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, KVConnectorRole

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import Bench
from kvconform_adapters.tap import tap
from kvconform_adapters.vllm import cache_specs, compat, ranks

HOOKS = [
    name
    for name, member in vars(KVConnectorBase_V1).items()
    if callable(member) and not name.startswith("_")
]


def _config_of_rank(config: Any, rank: int) -> Any:
    own = copy.copy(config)
    own.parallel_config = copy.copy(config.parallel_config)
    own.parallel_config.rank = rank
    own.compilation_config = copy.copy(config.compilation_config)
    own.compilation_config.static_forward_context = {}
    return own


class Placement(NamedTuple):
    """An engine's place beside another."""

    first_rank: int = 0
    first_block: int = 0
    tp_ratio: int = 1
    """Each of its ranks holds the heads of so many of the other's."""


class Worker:
    """Most of its public methods answer the executor's calls of the same name."""

    def __init__(
        self, config: Any, setup: EngineSetup, bench: Bench, placement: Placement, rank: int
    ) -> None:
        self._placement = placement
        self._config = _config_of_rank(config, rank) if rank else config
        self.setup, self.bench, self.rank = setup, bench, rank
        self._stage, self._rank_in_stage = divmod(rank, setup.ranks)
        self.caches = cache_specs.caches_of(setup, self._stage)
        self.connector: Any = None
        self.layers: list[CacheLayer] = []

    def enter(self) -> None:
        """Make this process look like this rank's."""
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        engine_number = bool(self._placement.first_rank)
        ranks.become(self.rank, self.setup, engine_number)

    @property
    def is_entered(self) -> bool:
        return (
            self.connector is not None and kv_transfer_state._KV_CONNECTOR_AGENT is self.connector
        )

    def enter_to_start(self) -> None:
        self.enter()
        compat.replace_current_config(self._config)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        is_of_a_pair = "prefill-decode" in self.bench.subject.capabilities
        return {
            name: cache_specs.layer_spec(self.setup, cache, is_of_a_pair)
            for name, cache in self.caches.items()
        }

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM takes the first, unless the connector asks for another."""
        by_token, by_head = ["LBNHC", "BLNHC"], ["LBHNC", "BLHNC"]
        return by_head + by_token if self.setup.head_major else by_token + by_head

    def set_kv_cache_layout(self, *layout: Any) -> None:
        """The engine has already noted it in the config that this worker shares."""

    set_mamba_block_size = set_kv_cache_layout

    def determine_available_memory(self) -> int:
        return 1 << 30

    def initialize(self, kv_cache_config: Any) -> None:
        raise NotImplementedError

    def _create_connector(self, kv_cache_config: Any) -> None:
        self.connector = KVConnectorFactory.create_connector(
            self._config, KVConnectorRole.WORKER, kv_cache_config
        )
        self.enter()
        for name in HOOKS if self.bench.trace.is_heard(trace.HookCalled) else ():
            tap(self.connector, name, self._announcing(name))

    def _announcing(self, name: str) -> Callable[..., Any]:
        def announce(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.bench.trace.emit(trace.HookCalled(name))
            return hook(*args, **kwargs)

        return announce

    def _note_caches(self, kv_cache_config: Any, caches: Mapping[str, torch.Tensor]) -> None:
        groups, setup = enumerate(kv_cache_config.kv_cache_groups), self.setup
        group_of = {name: number for number, group in groups for name in group.layer_names}
        # MLA's latent is the same on every rank, and connectors may rightly store it once.
        is_replicated, tp_ratio = setup.mla and not setup.context_parallel, self._placement.tp_ratio
        self.layers = [
            CacheLayer(
                name,
                part,
                number + (0 if is_replicated else self._rank_in_stage + offset) * setup.caches,
                group_of[name],
                group.block_size,
                group.window,
                group.state,
                self._placement.first_rank + self.rank,
                setup.shards,
                self._placement.first_block,
                attention_chunk=group.attention_chunk,
                is_circular=group.circular,
                calls_hooks=not is_indexer,
                kernel_blocks=len(part) // kv_cache_config.num_blocks,
            )
            for name, (number, group, is_indexer) in self.caches.items()
            for offset, part in enumerate(cache_specs.as_pages(caches[name]).chunk(tp_ratio, dim=1))
        ]

    @property
    def replays_full_graphs(self) -> bool:
        """As vLLM does for decodes by default, unless the connector needs its hooks for layers."""
        extra = self._config.kv_transfer_config.kv_connector_extra_config
        return self.setup.full_graphs and not self.connector.requires_piecewise_for_cudagraph(extra)

    def compile_or_warm_up_model(self) -> Any:
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self) -> None:
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self) -> Any:
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(self._stage, self._rank_in_stage): metadata}

    def get_simple_cpu_offload_num_cpu_blocks(self) -> int | None:
        return compat.simple_offload_blocks(self.connector)

    def synchronize_device(self) -> None:
        torch.accelerator.synchronize()

    def sleep(self, level: int = 1) -> None:
        """As vLLM's worker does, around an allocator that unmaps the memory but keeps its
        addresses. Whoever still reads there gets zeros here, and a fault on a real device."""
        self.synchronize_device()
        compat.optional_hook(self.connector, "unregister_kv_caches")()
        sizes = {page: layer.page_bytes for layer in self.layers for page in layer.pages}
        zeros = [(page, bytes(size)) for page, size in sizes.items()]
        self.bench.device.write("the release of the KV cache's memory", zeros)
        self.synchronize_device()

    def wake_up(self, tags: list[str] | None = None) -> None:
        compat.optional_hook(self.connector, "restore_kv_caches")()

    def shutdown(self) -> None:
        self.enter()
        connector, self.connector = self.connector, None
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        if connector:
            connector.shutdown()
