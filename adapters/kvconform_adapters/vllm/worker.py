"""What vLLM's own worker and our imitation of it both need, as one rank of an engine."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvconform import trace
from kvconform.core.setups import Group
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import Bench
from kvconform_adapters.vllm import cache_specs, compat, ranks, seams

_KV_TRANSFER_STATE: Any = seams.module_of(get_kv_transfer_group)


def options_of_this_release() -> list[str]:
    """The switches of a set-up that every connector is run with."""
    has = {
        "retention": compat.HAS_RETENTION,
        **dict.fromkeys(("full_graphs", "no_prefix_caching", "no_chunked_prefill"), True),
        "head_major": compat.LAYS_OUT_BY_HEAD,
        "v1_runner": compat.HAS_V1_RUNNER,
    }
    return [option for option, is_there in has.items() if is_there]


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
    has_another_model: bool = False


class CompilationTimes(NamedTuple):
    language_model: float = 0.0
    encoder: float = 0.0


class Worker:
    def __init__(
        self, config: Any, world: ranks.World, bench: Bench, placement: Placement, rank: int
    ) -> None:
        self._placement = placement
        self.config = _config_of_rank(config, rank) if rank else config
        self.world, self.setup, self.bench, self.rank = world, world.setup, bench, rank
        self._stage, self._rank_in_stage = divmod(rank, self.setup.ranks)
        self.caches = cache_specs.caches_of(self.setup, self._stage)
        self.connector: Any = None
        self.layers: list[CacheLayer] = []

    def load_model(self) -> None:
        """Called once, before any of the engine's calls."""

    def call(self, method: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Make one of the engine's calls. Returns a function that waits for the answer."""
        raise NotImplementedError

    def enter(self) -> None:
        """Make this process look like this rank's."""
        seams.patch(_KV_TRANSFER_STATE, _KV_CONNECTOR_AGENT=self.connector)
        self.world.become(self.rank)

    @property
    def is_entered(self) -> bool:
        return (
            self.connector is not None and _KV_TRANSFER_STATE._KV_CONNECTOR_AGENT is self.connector
        )

    def layer_specs(self) -> dict[str, Any]:
        is_of_a_pair = "prefill-decode" in self.bench.subject.capabilities
        return {
            name: cache_specs.layer_spec(self.setup, cache, is_of_a_pair)
            for name, cache in self.caches.items()
        }

    def _shard_of(self, group: Group) -> int:
        """Ranks with the same shard hold the same KV, which a connector may store only once."""
        setup = self.setup
        if group.state or setup.context_parallel:
            return self._rank_in_stage
        replicas = setup.ranks if setup.mla else group.head_replicas or setup.head_replicas
        return self._rank_in_stage // replicas

    def _parts_of(self, cache: Any) -> Sequence[torch.Tensor]:
        """A part for each of the other engine's ranks whose heads this rank holds."""
        pages, tp_ratio = cache_specs.as_pages(cache), self._placement.tp_ratio
        if tp_ratio > 1 and pages.stride(1) < pages.stride(2):
            raise NotImplementedError("unequal ranks are modelled only with a head-major layout")
        return pages.chunk(tp_ratio, dim=1)

    def _note_caches(self, kv_cache_config: Any, caches: Mapping[str, torch.Tensor]) -> None:
        groups, setup = enumerate(kv_cache_config.kv_cache_groups), self.setup
        group_of = {name: number for number, group in groups for name in group.layer_names}
        first_shard = self._placement.has_another_model * setup.ranks
        self.layers = [
            CacheLayer(
                name,
                part,
                number + (first_shard + self._shard_of(group) + offset) * setup.caches,
                group_of[name],
                group.block_size,
                group.window,
                group.state,
                self._placement.first_rank + self.rank,
                1 if group.state else setup.shards,
                self._placement.first_block,
                attention_chunk=group.attention_chunk,
                is_circular=group.circular,
                calls_hooks=not is_indexer,
                kernel_blocks=len(part) // kv_cache_config.num_blocks,
            )
            for name, (number, group, is_indexer) in self.caches.items()
            for offset, part in enumerate(self._parts_of(caches[name]))
        ]

    @property
    def replays_full_graphs(self) -> bool:
        """As vLLM does for decodes by default, unless the connector needs its hooks for layers."""
        extra = self.config.kv_transfer_config.kv_connector_extra_config
        return self.setup.full_graphs and not self.connector.requires_piecewise_for_cudagraph(extra)

    # The engine's calls that would need attention kernels, a compiler or vLLM's memory allocator.

    def get_supported_kv_cache_layouts(self, *args: Any, **kwargs: Any) -> list[str]:
        """vLLM takes the first, unless the connector asks for another."""
        by_token, by_head = ["LBNHC", "BLNHC"], ["LBHNC", "BLHNC"]
        is_by_head = self.setup.head_major or self.setup.second_engine == "parallelism"
        layouts = by_head + by_token if is_by_head else by_token + by_head
        return [layout for layout in layouts if layout[0] == "B" or not self.setup.block_major]

    def determine_available_memory(self, *args: Any, **kwargs: Any) -> int:
        return 1 << 30

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> CompilationTimes:
        return CompilationTimes()

    def sleep(self, *args: Any, **kwargs: Any) -> None:
        """As vLLM's worker does, around an allocator that unmaps the memory but keeps its
        addresses. Whoever still reads there gets zeros here, and a fault on a real device."""
        torch.accelerator.synchronize()
        if unregister := seams.optional(self.connector, "unregister_kv_caches", ">=0.33"):
            unregister()
        sizes = {page: layer.page_bytes for layer in self.layers for page in layer.pages}
        zeros = [(page, bytes(size)) for page, size in sizes.items()]
        self.bench.device.write("the release of the KV cache's memory", zeros)
        torch.accelerator.synchronize()
        self.bench.trace.emit(trace.MemoryReleased(sizes.keys()))

    def wake_up(self, *args: Any, **kwargs: Any) -> None:
        if restore := seams.optional(self.connector, "restore_kv_caches", ">=0.33"):
            restore()

    def shutdown(self) -> None:
        connector, self.connector = self.connector, None
        self.enter()
        if connector:
            connector.shutdown()
