"""One rank's `Worker`, between kvconform's executor and the fingerprint model."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker import gpu_worker

from kvconform.core.errors import describe
from kvconform.core.setups import EngineSetup
from kvconform.core.source import Site
from kvconform.protocols import Bench
from kvconform.sim.simulation import active
from kvconform_adapters.tap import tap
from kvconform_adapters.vllm import compat, ranks
from kvconform_adapters.vllm.config import model_config
from kvconform_adapters.vllm.real import platform
from kvconform_adapters.vllm.real.model import FingerprintModel
from kvconform_adapters.vllm.real.sampling import Sampler
from kvconform_adapters.vllm.real.scope import InConnector, in_runner
from kvconform_adapters.vllm.worker import HOOKS, Placement, Worker


@register_model_loader("kvconform")
class _Loader(BaseModelLoader):  # type: ignore[misc]
    model: ClassVar[FingerprintModel]

    def download_model(self, *args: Any) -> None: ...
    def load_weights(self, *args: Any) -> None: ...

    def load_model(self, *args: Any, **kwargs: Any) -> FingerprintModel:
        return self.model


class RealWorker(Worker):
    def __init__(
        self, config: Any, setup: EngineSetup, bench: Bench, placement: Placement, rank: int
    ) -> None:
        super().__init__(config, setup, bench, placement, rank)
        platform.install()
        self._has_sampled = False
        self._in_connector = InConnector()
        self._config.load_config.load_format = "kvconform"
        self.enter()
        with self._starting(), set_current_vllm_config(self._config):
            in_runner(self._load_model)
        ranks.become(0, setup)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Unless the connector raised it, an error says that this release needs more beneath it."""
        try:
            yield
        except Exception as error:
            if error is self._in_connector.last_error:
                raise
            raise active().refuse(f"this start of vLLM's worker ({describe(error)})") from error

    def _load_model(self) -> None:
        config = self._config
        if self.setup.multimodal:  # the model has no encoder, so the runner is not told
            config = copy.copy(config)
            config.model_config = model_config(self.setup.model_copy(update={"multimodal": False}))
        self._worker = gpu_worker.Worker(config, 0, self.rank, "", self.rank == 0)
        self._worker.init_device()
        self._model = _Loader.model = FingerprintModel(self, self._config)
        self._worker.load_model()
        runner = self._worker.model_runner
        if type(runner.model_state) is not self._model.get_model_state_cls():
            raise NotImplementedError("its runner lets no model learn the requests' names")
        runner.sampler = Sampler(self.bench.model, self._model, runner.req_states)
        runner.rejection_sampler = runner.sampler if self.setup.draft_tokens else None

    def get_kv_cache_spec(self) -> dict[str, Any]:
        ask = getattr(self._worker, "get_kv_cache_layer_configs", None)
        return dict((ask or self._worker.get_kv_cache_spec)())

    get_kv_cache_layer_configs = get_kv_cache_spec

    def initialize(self, kv_cache_config: Any) -> None:
        # Before vLLM would, since it then broadcasts the engine's id among the ranks.
        self._create_connector(kv_cache_config)
        for name in HOOKS:
            tap(self.connector, name, self._in_connector)
        with self._starting():
            in_runner(self._worker.initialize_from_config, kv_cache_config)
            caches = {name: layer.kv_cache for name, layer in self._model.layers.items()}
            self._note_caches(kv_cache_config, caches)
            if self.replays_full_graphs:
                graphs = self._worker.model_runner.cudagraph_manager
                tap(graphs, "dispatch", self._choose_graph)
                graphs.run_fullgraph = lambda shape: self._model.forward(has_hooks=False)
        for layer in self.layers:
            storage = layer.tensor.untyped_storage()
            active().kv_cache.add(storage.data_ptr(), storage.nbytes())
        torch.accelerator.synchronize()

    def _choose_graph(self, dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As if a full graph had been captured for each number of decodes."""
        shape, (requests, _, uniform_count) = dispatch(*args, **kwargs), args[:3]
        if uniform_count != 1 + self.setup.draft_tokens:
            return shape
        return dataclasses.replace(shape, cg_mode=CUDAGraphMode.FULL, num_reqs=requests)

    def _name_operation(self, label: str, site: Site) -> str:
        """As the imitation does, so that a finding is the same one on both workers."""
        if "zero" in label:
            return "block zeroing"
        if "mamba" not in site.path:
            return "a copy on write"
        return "the copy of a block's last state" if self._has_sampled else "the state move"

    def execute_model(self, step: Any) -> Callable[[], Any]:
        active().name_runners_operation, self._has_sampled = self._name_operation, False
        resumed = compat.resumed_requests(step.scheduled_cached_reqs)
        self._model.new_requests = {*(new.req_id for new in step.scheduled_new_reqs), *resumed}
        output = in_runner(self._worker.execute_model, step)
        return lambda: output

    def sample_tokens(self, grammar_output: None) -> Callable[[], Any]:
        active().name_runners_operation, self._has_sampled = self._name_operation, True
        batch, pending = self._model.batch, in_runner(self._worker.sample_tokens, grammar_output)

        def collect() -> Any:
            if not isinstance(pending, AsyncModelRunnerOutput):
                return pending
            output = in_runner(pending.get_output)
            # Only now is it known whether the pass read garbage, and so sampled wrong tokens.
            for work, tokens in zip(batch, output.sampled_token_ids, strict=True):
                sampled = self.bench.model.sample(work) if self.rank == 0 else tokens
                if tokens and sampled != self.bench.model.next_tokens(work):
                    tokens[:] = sampled
            return output

        return collect

    def take_draft_token_ids(self) -> Any:
        return in_runner(self._worker.take_draft_token_ids)
