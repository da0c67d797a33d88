"""One rank's `Worker`, between kvconform's executor and the fingerprint model."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvconform import trace
from kvconform.core.losses import one_line
from kvconform.core.missing import misfit
from kvconform.core.source import Site
from kvconform.model import Work
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.config import model_config
from kvconform_adapters.vllm.real import platform
from kvconform_adapters.vllm.real.backing import InConnector, backing_of
from kvconform_adapters.vllm.real.model import FingerprintModel
from kvconform_adapters.vllm.real.sampling import Drafter, Sampler
from kvconform_adapters.vllm.worker import Worker

_HOOKS = [
    name
    for name, member in vars(KVConnectorBase_V1).items()
    if callable(member) and not name.startswith("_")
]


@register_model_loader("kvconform")
@seams.stand_in
class _Loader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, *args: Any) -> None: ...
    def load_weights(self, *args: Any) -> None: ...

    def load_model(self, *args: Any, **kwargs: Any) -> FingerprintModel:
        model: FingerprintModel = RealWorker.entered.model
        return model


def _create_connector(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The factory is vLLM's, and each rank's worker asks it."""
    worker, bound = RealWorker.entered, functools.partial(create, *args, **kwargs)
    return worker.adopt(bound) if worker and worker.awaits_its_connector else bound()


seams.tap(KVConnectorFactory, "create_connector", _create_connector)


class RealWorker(Worker):
    entered: ClassVar[Any] = None
    """The rank whose turn it is."""
    awaits_its_connector = False
    model: FingerprintModel

    def enter(self) -> None:
        RealWorker.entered = self
        super().enter()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Unless the connector raised it, an error may come of what lies beneath the worker."""
        try:
            yield
        except Exception as error:
            if error is not self._in_connector.last_error and not misfit(error):
                reason = f"vLLM's worker did not start: {one_line(error)}"
                self.bench.trace.emit(trace.Inconclusive(reason))
            raise

    def load_model(self) -> None:
        self._backing = backing_of(self)
        self._in_connector = InConnector(self._backing)
        self._in_runner = functools.partial(self._backing.call_as, True)
        with self._starting():
            platform.install()
            vars(torch.ops._C)["get_cuda_view_from_cpu_tensor"] = self._backing.seen_from_the_device
            self._in_runner(self._load_model)

    def _load_model(self) -> None:
        # vLLM remembers the last stream that was set, and would else make one of its own.
        torch.cuda.set_stream(torch.cuda.current_stream())
        config = self.config
        config.load_config.load_format = "kvconform"
        if self.setup.multimodal:  # the model has no encoder, so the runner is not told
            config = copy.copy(config)
            config.model_config = model_config(self.setup.model_copy(update={"multimodal": False}))
        if self.setup.draft_tokens:
            drafter = functools.partial(Drafter, lambda: self.model.run_the_drafter())
            seams.patch(seams.module_of(GPUModelRunner), init_speculator=drafter)
        self._wrapper = WorkerWrapperBase(0, self.rank)
        arguments = {
            "vllm_config": config,
            "local_rank": 0,
            "rank": self.rank,
            "distributed_init_method": "",
            "is_driver_worker": self._rank_in_stage == 0,
            "shared_worker_lock": threading.Lock(),
        }
        self._wrapper.init_worker([arguments])
        self._wrapper.init_device()
        self.model = FingerprintModel(self)
        self._wrapper.load_model()
        self._put_ours_beneath(self._wrapper.worker)

    def _put_ours_beneath(self, worker: Any) -> None:
        runner = self._runner = worker.model_runner
        if self.rank >= self.setup.sampling_rank:
            sampler = Sampler(self.bench.model, self.model, runner, self._backing.upload)
            seams.patch(runner, sampler=sampler)
            if self.setup.draft_tokens:
                seams.patch(runner, rejection_sampler=sampler)
        seams.tap(worker, "initialize_from_config", self._initialize)
        seams.patch(
            worker,
            determine_available_memory=self.determine_available_memory,
            compile_or_warm_up_model=self.compile_or_warm_up_model,
            sleep=functools.partial(self._in_connector, self.sleep),
            wake_up=functools.partial(self._in_connector, self.wake_up),
        )
        layouts = self.get_supported_kv_cache_layouts
        seams.patch(worker, ">=0.29", get_supported_kv_cache_layouts=layouts)

    def shutdown(self) -> None:
        self.awaits_its_connector = False
        super().shutdown()
        RealWorker.entered = None

    def adopt(self, create: Callable[[], Any]) -> Any:
        """Create the connector that vLLM's worker has asked for, and watch its hooks."""
        self.awaits_its_connector = False  # a connector may create others within it
        self.connector = self._in_connector(create)
        for name in _HOOKS:
            seams.tap(self.connector, name, self._in_connector)
        return self.connector

    def _initialize(self, hook: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        self.awaits_its_connector = True
        with self._starting():
            hook(kv_cache_config, *args, **kwargs)
            if self.connector is None:
                raise RuntimeError("it allocated the KV cache, and never created its connector")
            caches = {name: layer.kv_cache for name, layer in self.model.layers.items()}
            self._note_caches(kv_cache_config, caches)
            self.model.follow(self._runner, self._backing.batches(self))
            if self.setup.kv_checksum:  # its kernel reads the cache, so its results must wait too
                seams.tap(self._runner.kv_connector, "_checksum", self._in_connector)
            if self.replays_full_graphs:
                graphs = self._runner.cudagraph_manager
                seams.tap(graphs, "dispatch", self._choose_graph)
                seams.patch(graphs, run_fullgraph=self._replay_graph)
        for layer in self.layers:
            self._backing.note_kv_cache(layer.tensor)
        torch.accelerator.synchronize()

    def _choose_graph(self, dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As if a full graph had been captured for each number of decodes."""
        shape, (requests, _, uniform_count) = dispatch(*args, **kwargs), args[:3]
        if uniform_count != 1 + self.setup.draft_tokens:
            return shape
        return dataclasses.replace(shape, cg_mode=CUDAGraphMode.FULL, num_reqs=requests)

    def _replay_graph(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.forward(has_hooks=False)

    def _name_operation(self, label: str, site: Site) -> str:
        """As the imitation does, so that a finding is the same one on both workers."""
        if "zero" in label:
            return "block zeroing"
        if "mamba" not in site.path:
            return "a copy on write"
        return "the copy of a block's last state" if self.model.has_run else "the state move"

    def call(self, method: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        self._backing.name_operations(self._name_operation)
        answer = self._in_runner(run_method, self._wrapper, method, args, kwargs)
        if isinstance(answer, AsyncModelRunnerOutput):
            return functools.partial(self._collect, answer, self.model.batch)
        return lambda: answer

    def _collect(self, pending: Any, batch: list[Work]) -> Any:
        output, model = self._in_runner(pending.get_output), self.bench.model
        self.bench.device.observe()
        # Only now is it known whether the pass read garbage, and so sampled wrong tokens.
        is_taken = self.rank == self.setup.sampling_rank
        for work, tokens in zip(batch, output.sampled_token_ids if is_taken else (), strict=False):
            sampled = model.sample(work)
            if tokens and sampled != model.next_tokens(work):
                tokens[:] = sampled
        return output
