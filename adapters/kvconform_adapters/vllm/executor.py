"""Passes the engine's calls to each rank's worker, as if through a pipe."""

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.executor.abstract import Executor

from kvconform.protocols import Bench
from kvconform_adapters.vllm import ranks
from kvconform_adapters.vllm.worker import Worker


def _as_another_process_sees(message: Any) -> Any:
    return pickle.loads(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class _Collected(Future[Any]):
    """An output that waits for the device only when the engine asks for it."""

    def __init__(self, collect: Callable[[], Any]) -> None:
        super().__init__()
        self._collect = collect

    @functools.cached_property
    def _output(self) -> Any:
        return self._collect()

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Any:
        return self._output


class InProcessExecutor(Executor):  # type: ignore[misc]
    def __init__(self, workers: list[Worker], bench: Bench, config: Any) -> None:
        self._workers, self._bench = workers, bench
        super().__init__(config)

    def _init_executor(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def _on_each(self, calls: list[Callable[[], Any]]) -> list[Any]:
        if len(calls) == 1 and self._workers[0].is_entered:
            return [calls[0]()]
        results = []
        for worker, call in zip(self._workers, calls, strict=True):
            worker.enter()
            results.append(call())
        self._workers[0].enter()
        return results

    def _initialize(self, kv_cache_configs: list[Any]) -> None:
        workers = self._workers
        configs = zip(workers, _as_another_process_sees(kv_cache_configs), strict=True)
        starts: list[Any] = [functools.partial(worker.initialize, own) for worker, own in configs]
        with set_current_vllm_config(self.vllm_config):
            if len(workers) == 1:
                self._on_each(starts)
            else:
                ranks.start_together([worker.enter_to_start for worker in workers], starts)
                torch.accelerator.synchronize()
        own = [layer for worker in workers for layer in worker.layers]
        others = [layer for layer in self._bench.model.layers if layer.rank < own[0].rank]
        self._bench.model.bind(others + own)

    def _collect(self, collectors: list[Callable[[], Any]]) -> Any:
        outputs = _as_another_process_sees(self._on_each(collectors))
        if len(outputs) == 1:  # vLLM's executor for one process does not aggregate either
            return outputs[0]
        return self.kv_output_aggregator.aggregate(outputs)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        if method == "initialize_from_config":
            return self._initialize(*args)
        is_step = method in ("execute_model", "sample_tokens")
        calls: list[Any] = [
            functools.partial(
                getattr(worker, method),
                *_as_another_process_sees(args) if method == "execute_model" else args,
                **kwargs or {},
            )
            for worker in self._workers
        ]
        results = self._on_each(calls)
        if not is_step:
            return results
        collect = functools.partial(self._collect, results)
        return [_Collected(collect) if non_block else collect()]
