"""Takes the place of one rank's GPU worker."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from kvconform.model import Work
from kvconform_adapters.vllm import compat, seams
from kvconform_adapters.vllm.attention_layer import AttentionLayer
from kvconform_adapters.vllm.batch_planner import BatchPlanner
from kvconform_adapters.vllm.imitation.allocation import allocate
from kvconform_adapters.vllm.imitation.attention_metadata import AttentionMetadata
from kvconform_adapters.vllm.imitation.glue import V1Glue, V2Glue
from kvconform_adapters.vllm.seams import sources
from kvconform_adapters.vllm.worker import Worker


@functools.cache
def _keeps_prefills_out_of_graphs() -> bool:
    """Even one of a single token. The runner's source is read, since importing it may fail."""
    runner = sources.text_of("vllm.v1.worker.gpu.model_runner")
    return "has_prefill" in runner and "decode_graph_eligible" not in runner


@seams.stand_in
class ImitatedWorker(Worker):
    """Its public methods answer the engine's calls of the same name."""

    def call(self, method: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        answer = getattr(self, method)(*args, **kwargs)
        return answer if callable(answer) else lambda: answer

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self.layer_specs()

    get_kv_cache_layer_configs = get_kv_cache_spec

    def set_kv_cache_layout(self, *layout: Any) -> None:
        """The engine has already noted it in the config that this worker shares."""

    set_mamba_block_size = set_kv_cache_layout

    def notify_kv_cache_ready(self) -> None:
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self) -> Any:
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(self._stage, self._rank_in_stage): metadata}

    def get_simple_cpu_offload_num_cpu_blocks(self) -> Any:
        return getattr(getattr(self.connector, "worker_handler", None), "num_cpu_blocks", None)

    def synchronize_device(self) -> None:
        torch.accelerator.synchronize()

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        config, setup, device = self.config, self.setup, self.bench.device.torch_device
        kv_cache_config = kv_cache_configs[self.rank]
        self._accelerator = torch.get_device_module(device)
        # vLLM remembers the stream that was set last, which may be an earlier example's.
        self._accelerator.set_stream(self._accelerator.current_stream())
        # Connectors reach the caches and the attention back end through these, too.
        layers = {name: AttentionLayer(setup.kernel_block_size) for name in self.caches}
        config.compilation_config.static_forward_context.update(layers)
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(config, role, kv_cache_config)
        self.enter()
        caches = allocate(config, kv_cache_config, setup, self.layer_specs(), device)
        for name, cache in caches.items():
            layers[name].kv_cache = cache
        glue = V1Glue if setup.v1_runner else V2Glue
        self._glue = glue(config, kv_cache_config, self.connector, caches)
        self._note_caches(kv_cache_config, caches)
        self._tensors = {layer.name: layer.tensor for layer in self.layers} | caches
        self._planner = BatchPlanner(self.bench.model, self.layers, self._move_pages)
        self._has_full_graphs = self.replays_full_graphs
        self._indices = torch.arange(setup.max_running, dtype=torch.int32, device=device)
        self._accelerator.synchronize()  # as vLLM's worker does: the cache's zeros must be there

    def execute_model(self, step: Any) -> Any:
        with torch._C._InferenceMode(True):
            self._step = step
            self._glue.before_blocks_change(step)
            self._planner.update_requests(step)
            self._prepare_blocks(step)
            if step.total_num_scheduled_tokens:
                self._forward(step)
                return None
            return self._glue.no_forward(step)

    def _move_pages(self, label: str, pairs: list[tuple[int, int]]) -> None:
        """Only a model with Mamba states moves any, and its pages all have one size."""
        self.bench.device.move(label, pairs, self.setup.page_bytes)

    def _prepare_blocks(self, step: Any) -> None:
        if blocks := step.new_block_ids_to_zero:
            zeros = {
                each.pages: bytes(each.page_bytes) for each in self.layers if not each.is_state
            }
            runs = [(pages[block], data) for pages, data in zeros.items() for block in blocks]
            self.bench.device.write("block zeroing", runs)
        if copies := compat.block_copies(step):
            tensors = dict.fromkeys(layer.pages for layer in self.layers)
            pairs = [(pages[src], pages[dst]) for pages in tensors for src, dst in copies]
            self._move_pages("a copy on write", pairs)

    def _is_a_decode(self, batch: list[Work]) -> bool:
        """Whether the batch has the one shape for which vLLM captures full CUDA graphs."""
        if _keeps_prefills_out_of_graphs() and any(map(self._planner.is_prefilling, batch)):
            return False
        return all(
            work.start and work.end - work.start == 1 + work.drafts == 1 + self.setup.draft_tokens
            for work in batch
        )

    def _forward(self, step: Any) -> None:
        self._batch = batch = self._planner.prepare_batch(step)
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
        is_a_graph = self._has_full_graphs and self._is_a_decode(batch)
        has_context = self.setup.v1_runner or not is_a_graph
        context = set_forward_context(metadata, self.config) if has_context else None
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
        rows = {request: row for row, request in enumerate(sampled)}
        output = ModelRunnerOutput(
            req_ids=list(sampled),
            sampled_token_ids=list(sampled.values()),
            **seams.fields(ModelRunnerOutput, "<0.34", req_id_to_index=rows),
        )
        # vLLM launches this just after the output's copy. Only a connector that is faster than one
        # small kernel could overtake it, so all are given the benefit of the doubt.
        sampling = self._planner.finish_batch(batch)
        forward_done = self._accelerator.current_stream().record_event()
        with torch._C._InferenceMode(True):
            take_results = self._glue.after_sampling(
                self._step, output, self.setup.draft_tokens > 0
            )

        def collect() -> Any:
            forward_done.synchronize()
            self.bench.device.observe()
            for work in batch if self.rank == self.setup.sampling_rank else ():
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
