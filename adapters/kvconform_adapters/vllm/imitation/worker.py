"""Takes the place of one rank's GPU worker."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import DraftTokenIds

from kvconform_adapters.vllm import cache_specs, compat
from kvconform_adapters.vllm.attention_layer import AttentionLayer
from kvconform_adapters.vllm.imitation.attention_metadata import AttentionMetadata
from kvconform_adapters.vllm.imitation.glue import V1Glue, V2Glue
from kvconform_adapters.vllm.imitation.runner import Runner
from kvconform_adapters.vllm.worker import Worker


class ImitatedWorker(Worker):
    def initialize(self, kv_cache_config: Any) -> None:
        config, setup, device = self._config, self.setup, self.bench.device.torch_device
        self._accelerator = torch.get_device_module(device)
        # Connectors reach the caches and the attention back end through these, too.
        layers = {name: AttentionLayer(setup.kernel_block_size) for name in self.caches}
        config.compilation_config.static_forward_context.update(layers)
        self._create_connector(kv_cache_config)
        caches = cache_specs.allocate(
            config, kv_cache_config, setup, self.get_kv_cache_spec(), device
        )
        for name, cache in caches.items():
            layers[name].kv_cache = cache
        self._glue = (V1Glue if setup.v1_runner else V2Glue)(config, self.connector, caches)
        self._note_caches(kv_cache_config, caches)
        self._tensors = {layer.name: layer.tensor for layer in self.layers} | caches
        self._runner = Runner(setup, self.bench, self.layers)
        self._has_full_graphs = self.replays_full_graphs
        self._indices = torch.arange(setup.max_running, dtype=torch.int32, device=device)
        self._accelerator.synchronize()  # as vLLM's worker does: the cache's zeros must be there

    def execute_model(self, step: Any) -> Callable[[], Any]:
        with torch._C._InferenceMode(True):
            self._step = step
            self._glue.before_blocks_change(step)
            self._runner.update_requests(step)
            self._runner.prepare_blocks(step)
            if step.total_num_scheduled_tokens:
                self._forward(step)
                return lambda: None
            output = self._glue.no_forward(step)
            return lambda: output

    def _forward(self, step: Any) -> None:
        self._batch = batch = self._runner.prepare_batch(step)
        connector, device = self.connector, self.bench.device
        metadata = {layer.name: AttentionMetadata(batch, layer, device) for layer in self.layers}

        def with_hooks(attend: Callable[[], None], name: str) -> None:
            if is_bound := connector.has_connector_metadata():
                connector.wait_for_layer_load(name)
            attend()
            if is_bound:
                connector.save_kv_layer(name, self._tensors[name], metadata[name])

        inputs = SimpleNamespace(
            req_ids=[work.request for work in batch],
            num_tokens=step.total_num_scheduled_tokens,
            idx_mapping=self._indices,
        )
        is_a_graph = self._has_full_graphs and self._runner.is_a_decode(batch)
        has_context = self.setup.v1_runner or not is_a_graph
        context = set_forward_context(metadata, self._config) if has_context else None
        with context or contextlib.nullcontext(), self._glue.forward(step, inputs, metadata):
            self.bench.model.forward(
                batch,
                around_attention=None if is_a_graph else with_hooks,
                layers=self.layers,
                is_last_rank=self.rank == self.setup.workers - 1,
            )

    def sample_tokens(self, grammar_output: None) -> Callable[[], Any]:
        batch = self._batch
        sampled: dict[str, list[int]] = {work.request: [] for work in batch}
        output = compat.runner_output(sampled)
        # vLLM launches this just after the output's copy. Only a connector that is faster than one
        # small kernel could overtake it, so all are given the benefit of the doubt.
        sampling = self._runner.finish_batch(batch)
        forward_done = self._accelerator.current_stream().record_event()
        with torch._C._InferenceMode(True):
            take_results = self._glue.after_sampling(
                self._step, output, self.setup.draft_tokens > 0
            )

        def collect() -> Any:
            forward_done.synchronize()
            self.bench.device.observe()
            for work in batch if self.rank == 0 else ():
                tokens = self.bench.model.sample(work)
                sampled[work.request] += tokens if work in sampling else []
            if take_results:
                take_results(output)
            return output

        return collect

    def take_draft_token_ids(self) -> Any:
        """Which drafts are right is decided when they are verified."""
        drafts = [[-1] * self.setup.draft_tokens for _ in self._batch]
        return DraftTokenIds([work.request for work in self._batch], drafts)
