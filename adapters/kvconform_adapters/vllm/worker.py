"""Takes the place of one rank's GPU worker."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import DraftTokenIds

from kvconform.core.setups import EngineSetup
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import Bench
from kvconform_adapters.vllm import compat, ranks
from kvconform_adapters.vllm.attention_layer import AttentionLayer
from kvconform_adapters.vllm.attention_metadata import AttentionMetadata
from kvconform_adapters.vllm.glue import V1Glue, V2Glue
from kvconform_adapters.vllm.runner import Runner


def _config_of_rank(config: Any, rank: int) -> Any:
    own = copy.copy(config)
    own.parallel_config = copy.copy(config.parallel_config)
    own.parallel_config.rank = rank
    own.compilation_config = copy.copy(config.compilation_config)
    own.compilation_config.static_forward_context = {}
    return own


class Placement(NamedTuple):
    """An engine's place beside another, in a prefill/decode pair."""

    first_rank: int = 0
    tp_ratio: int = 1
    """Each of its ranks holds the heads of so many of the other's."""


class Worker:
    """Most of its public methods answer the executor's calls of the same name."""

    def __init__(
        self, config: Any, setup: EngineSetup, bench: Bench, placement: Placement, rank: int
    ) -> None:
        self._placement = placement
        self._config = _config_of_rank(config, rank) if rank else config
        self._setup, self._bench, self._rank = setup, bench, rank
        self._accelerator = torch.get_device_module(bench.device.torch_device)
        groups = [group for group in setup.groups for _ in range(setup.layers)]
        self._groups = {
            f"model.layers.{n}.{'mixer' if group.state else 'self_attn.attn'}": group
            for n, group in enumerate(groups)
        }
        self.connector: Any = None
        self.layers: list[CacheLayer] = []

    def enter(self) -> None:
        """Make this process look like this rank's."""
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        ranks.become(self._rank, self._setup.ranks, self._setup.shards)

    @property
    def is_entered(self) -> bool:
        return (
            self.connector is not None and kv_transfer_state._KV_CONNECTOR_AGENT is self.connector
        )

    def enter_to_start(self) -> None:
        self.enter()
        compat.replace_current_config(self._config)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {name: compat.layer_spec(self._setup, group) for name, group in self._groups.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC", "LBNHC"]

    def set_kv_cache_layout(self, *layout: Any) -> None:
        """The engine has already noted it in the config that this worker shares."""

    set_mamba_block_size = set_kv_cache_layout

    def determine_available_memory(self) -> int:
        return 1 << 30

    def initialize(self, kv_cache_config: Any) -> None:
        config, setup = self._config, self._setup
        # Connectors reach the caches and the attention back end through these, too.
        layers = {name: AttentionLayer() for name in self._groups}
        config.compilation_config.static_forward_context.update(layers)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_cache_config
        )
        self.enter()
        device, specs = self._bench.device.torch_device, self.get_kv_cache_spec()
        caches = compat.allocate_kv_caches(config, kv_cache_config, specs, device)
        for name, cache in caches.items():
            layers[name].kv_cache = cache
        self._glue = (V1Glue if setup.v1_runner else V2Glue)(config, self.connector, caches)
        groups = enumerate(kv_cache_config.kv_cache_groups)
        group_of = {name: number for number, group in groups for name in group.layer_names}
        # MLA's latent is the same on every rank, and connectors may rightly store it once.
        is_replicated, tp_ratio = setup.mla and not setup.context_parallel, self._placement.tp_ratio
        self.layers = [
            CacheLayer(
                name,
                part,
                number + (0 if is_replicated else self._rank + offset) * len(self._groups),
                group_of[name],
                group.block_size,
                group.window,
                group.state,
                self._placement.first_rank + self._rank,
                setup.shards,
            )
            for number, (name, group) in enumerate(self._groups.items())
            for offset, part in enumerate(compat.as_pages(caches[name]).chunk(tp_ratio, dim=1))
        ]
        self._runner = Runner(setup, self._bench, self.layers)
        self._accelerator.synchronize()  # as vLLM's worker does: the cache's zeros must be there

    def compile_or_warm_up_model(self) -> Any:
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self) -> None:
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self) -> Any:
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(0, self._rank): metadata}

    def get_simple_cpu_offload_num_cpu_blocks(self) -> int | None:
        return compat.simple_offload_blocks(self.connector)

    def shutdown(self) -> None:
        self.enter()
        connector, self.connector = self.connector, None
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        if connector:
            connector.shutdown()

    def execute_model(self, step: Any) -> Callable[[], Any]:
        self._step = step
        self._glue.before_blocks_change(step)
        self._runner.update_requests(step)
        self._runner.prepare_blocks(step)
        if not step.total_num_scheduled_tokens:
            output = self._glue.no_forward(step)
            return lambda: output
        self._batch = batch = self._runner.prepare_batch(step)
        connector, device = self.connector, self._bench.device
        metadata = {layer.name: AttentionMetadata(batch, layer, device) for layer in self.layers}
        with set_forward_context(metadata, self._config), self._glue.forward(step):
            self._bench.model.forward(
                batch,
                lambda layer: connector.wait_for_layer_load(layer.name),
                lambda layer: connector.save_kv_layer(
                    layer.name, layer.tensor, metadata[layer.name]
                ),
                self.layers,
                is_last_rank=self._rank == self._setup.ranks - 1,
            )
        return lambda: None

    def sample_tokens(self, grammar_output: None) -> Callable[[], Any]:
        batch = self._batch
        sampled: dict[str, list[int]] = {work.request: [] for work in batch}
        output = compat.runner_output(sampled)
        # vLLM launches this just after the output's copy. Only a connector that is faster than one
        # small kernel could overtake it, so all are given the benefit of the doubt.
        sampling = self._runner.finish_batch(batch)
        forward_done = self._accelerator.current_stream().record_event()
        take_results = self._glue.after_sampling(self._step, output)

        def collect() -> Any:
            forward_done.synchronize()
            self._bench.device.observe()
            for work in batch if self._rank == 0 else ():
                tokens = self._bench.model.sample(work)
                sampled[work.request] += tokens if work in sampling else []
            if take_results:
                take_results(output)
            return output

        return collect

    def take_draft_token_ids(self) -> Any:
        """Which drafts are right is decided when they are verified."""
        drafts = [[-1] * self._setup.draft_tokens for _ in self._batch]
        return DraftTokenIds([work.request for work in self._batch], drafts)
