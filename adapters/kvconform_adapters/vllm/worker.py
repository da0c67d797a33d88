"""Takes the place of vLLM's GPU worker and model runner. The connector glue is vLLM's own."""

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvconform.model import CacheLayer, Work
from kvconform.protocols import Bench
from kvconform.setups import EngineSetup
from kvconform_adapters.vllm import compat
from kvconform_adapters.vllm.attention_metadata import AttentionMetadata


def _as_another_process_sees(message: Any) -> Any:
    return pickle.loads(pickle.dumps(message))


@dataclass
class _RequestState:
    block_tables: list[list[int]]
    num_computed: int
    num_prefill: int


class Worker:
    """Its public methods answer the executor's calls of the same name."""

    def __init__(self, config: Any, setup: EngineSetup, bench: Bench) -> None:
        self._config, self._bench = config, bench
        self._accelerator = torch.get_device_module(bench.device.torch_device)
        self._setup, self._page_bytes = setup, setup.page_bytes
        groups = [group for group in setup.groups for _ in range(setup.layers)]
        self._layers = {f"model.layers.{n}.self_attn.attn": g for n, g in enumerate(groups)}
        self._requests: dict[str, _RequestState] = {}
        self.connector: Any = None

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {name: compat.layer_spec(self._setup, group) for name, group in self._layers.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC", "LBNHC"]

    def set_kv_cache_layout(self, *layout: Any) -> None:
        """The engine has already noted it in the config that this worker shares."""

    def determine_available_memory(self) -> int:
        return 1 << 30

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        [kv_cache_config] = _as_another_process_sees(kv_cache_configs)
        specs = self.get_kv_cache_spec()
        with set_current_vllm_config(self._config):
            self.connector = kv_transfer_state._KV_CONNECTOR_AGENT = (
                KVConnectorFactory.create_connector(
                    self._config, KVConnectorRole.WORKER, kv_cache_config
                )
            )
            device = self._bench.device.torch_device
            caches = compat.allocate_kv_caches(self._config, kv_cache_config, specs, device)
            self._glue = ActiveKVConnector(self._config, caches)
        groups = enumerate(kv_cache_config.kv_cache_groups)
        group_of = {name: number for number, group in groups for name in group.layer_names}
        # Connectors reach the caches through the forward context's layers, too.
        self._config.compilation_config.static_forward_context.update(
            {name: SimpleNamespace(kv_cache=cache) for name, cache in caches.items()}
        )
        self._bench.model.bind(
            [
                CacheLayer(name, caches[name], group_of[name], group.block_size, group.window)
                for name, group in self._layers.items()
            ]
        )

    def compile_or_warm_up_model(self) -> Any:
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self) -> None:
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self) -> Any:
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(0, 0): metadata}

    def get_simple_cpu_offload_num_cpu_blocks(self) -> int | None:
        return compat.simple_offload_blocks(self.connector)

    def shutdown(self) -> None:
        connector, self.connector = self.connector, None
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        if connector:
            connector.shutdown()

    def execute_model(self, scheduler_output: Any) -> Callable[[], Any]:
        self._step = step = _as_another_process_sees(scheduler_output)
        self._update_requests(step)
        self._prepare_blocks(step)  # the real runner also does this before any connector hook
        if not step.total_num_scheduled_tokens:
            output = self._glue.no_forward(step)
            return lambda: _as_another_process_sees(output)
        self._batch = [
            Work(name, state.num_computed, state.num_computed + count, state.block_tables)
            for name, count in step.num_scheduled_tokens.items()
            for state in [self._requests[name]]
        ]
        model, connector = self._bench.model, self.connector
        metadata = {
            layer.name: AttentionMetadata(self._batch, layer, self._bench.device)
            for layer in model.layers
        }
        with set_forward_context(metadata, self._config):
            self._glue.pre_forward(step)
            model.forward(
                self._batch,
                lambda layer: connector.wait_for_layer_load(layer.name),
                lambda layer: connector.save_kv_layer(
                    layer.name, layer.tensor, metadata[layer.name]
                ),
            )
        compat.optional_hook(self._glue, "finish_forward")()
        return lambda: None

    def _update_requests(self, step: Any) -> None:
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            tables = [list(table) for table in new.block_ids]
            state = _RequestState(tables, new.num_computed_tokens, len(new.prefill_token_ids))
            self._requests[new.req_id] = state
        cached = step.scheduled_cached_reqs
        updates = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
        for name, num_computed, new_blocks in updates:
            self._requests[name].num_computed = num_computed
            for table, blocks in zip(
                self._requests[name].block_tables, new_blocks or (), strict=False
            ):
                table += blocks

    def _prepare_blocks(self, step: Any) -> None:
        device, tensors = self._bench.device, {layer.pages for layer in self._bench.model.layers}
        if blocks := step.new_block_ids_to_zero:
            zeros = bytes(self._page_bytes)
            device.write("block zeroing", [(pages[b], zeros) for pages in tensors for b in blocks])
        if copies := compat.block_copies(step):
            pairs = [(pages[src], pages[dst]) for pages in tensors for src, dst in copies]
            device.move("a copy on write", pairs, self._page_bytes)

    def sample_tokens(self, grammar_output: None) -> Callable[[], Any]:
        model, batch = self._bench.model, self._batch
        sampling = [w for w in batch if w.end >= self._requests[w.request].num_prefill]
        sampled: dict[str, list[int]] = {work.request: [] for work in batch}
        output = compat.runner_output(sampled)
        forward_done = self._accelerator.current_stream().record_event()
        take_results = compat.optional_hook(self._glue, "transfer_results_taker")()
        output.kv_connector_output = compat.post_forward(self._glue, self._step)

        def collect() -> Any:
            forward_done.synchronize()
            self._bench.device.observe()
            for work in batch:
                token = model.next_token(work.request, work.end)
                sampled[work.request] += [token] if work in sampling else []
            if take_results:
                take_results(output)
            return _as_another_process_sees(output)

        return collect


class _Collected(Future[Any]):
    """An output that waits for the device only when the engine asks for it."""

    def __init__(self, collect: Callable[[], Any]) -> None:
        super().__init__()
        self._collect = functools.cache(collect)

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Any:
        return self._collect()


class InProcessExecutor(Executor):  # type: ignore[misc]
    def __init__(self, worker: Worker, config: Any) -> None:
        self.worker = worker
        super().__init__(config)

    def _init_executor(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> list[Any]:
        result = getattr(self.worker, method)(*args, **kwargs or {})
        if method in ("execute_model", "sample_tokens"):
            result = _Collected(result) if non_block else result()
        return [result]
