"""Passes the engine's calls to each rank's worker, as if through a pipe."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from kvconform.protocols import Bench
from kvconform_adapters.vllm import ranks, seams
from kvconform_adapters.vllm.worker import Worker


def _as_another_process_sees(message: Any) -> Any:
    return pickle.loads(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class _Collected(Future[Any]):
    """An answer that waits for the device only when the engine asks for it."""

    def __init__(self, collect: Callable[[], Any]) -> None:
        super().__init__()
        self._collect = functools.cache(collect)

    def __getitem__(self, rank: int) -> "_Collected":
        return _Collected(lambda: self.result()[rank])

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Any:
        return self._collect()


@seams.stand_in
class InProcessExecutor(Executor):  # type: ignore[misc]
    def __init__(self, workers: list[Worker], bench: Bench) -> None:
        self._workers, self._bench, self._setup = workers, bench, workers[0].setup

    def start(self, *args: Any, **kwargs: Any) -> "InProcessExecutor":
        """Given to the engine in place of an executor's class."""
        super().__init__(*args, **kwargs)
        return self

    def _init_executor(self) -> None:
        if self._setup.stages > 1:  # they agree on what they will send each other
            self._together([worker.load_model for worker in self._workers])
        else:
            self._in_turn({worker: worker.load_model for worker in self._workers})

    def check_health(self) -> None:
        pass

    def shutdown(self) -> None:
        """Only the connectors. vLLM's worker would also collect garbage and free its libraries."""
        for worker in reversed(self._workers):
            worker.shutdown()

    def _in_turn(self, calls: dict[Worker, Callable[[], Any]]) -> list[Any]:
        """Makes the calls in their order, and returns the answers in the order of the ranks."""
        if len(calls) == 1 and self._workers[0].is_entered:
            return [calls[self._workers[0]]()]
        answers = {}
        for worker, call in calls.items():
            worker.enter()
            answers[worker] = call()
        self._workers[0].enter()
        return [answers[worker] for worker in self._workers]

    def _together(self, calls: Sequence[Callable[[], Any]]) -> None:
        """For calls in which the ranks wait for each other."""
        with contextlib.ExitStack() as configs:

            def enter(worker: Worker) -> None:
                worker.enter()
                configs.enter_context(set_current_vllm_config(worker.config))

            entries = [functools.partial(enter, worker) for worker in self._workers]
            if len(calls) == 1:
                entries[0]()
                calls[0]()
            else:
                ranks.start_together(self._workers[0].world, entries, calls)
                torch.accelerator.synchronize()
        self._workers[0].enter()

    def _bind_the_model(self) -> None:
        own = [layer for worker in self._workers for layer in worker.layers]
        others = [layer for layer in self._bench.model.layers if layer.rank < own[0].rank]
        self._bench.model.bind(others + own)

    def _collect(self, collectors: list[Callable[[], Any]]) -> list[Any]:
        answers = self._in_turn(dict(zip(self._workers, collectors, strict=True)))
        if not any(isinstance(answer, ModelRunnerOutput) for answer in answers):
            return answers
        outputs: list[Any] = _as_another_process_sees(answers)
        if len(outputs) == 1:  # vLLM's executor for one process does not aggregate either
            return outputs
        return [self.kv_output_aggregator.aggregate(outputs, self._setup.sampling_rank)]

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        def call_of(worker: Worker) -> Callable[[], Any]:
            own_args, own_kwargs = _as_another_process_sees((args, kwargs or {}))
            return functools.partial(worker.call, method, own_args, own_kwargs)

        def is_called(name: str) -> bool:
            return method in (name, seams.new_spelling(name))

        if is_called("initialize_from_config"):
            self._together([call_of(worker) for worker in self._workers])
            return self._bind_the_model()
        # The last stage broadcasts the tokens that it has sampled, so it has the first turn.
        first = self._setup.sampling_rank if is_called("sample_tokens") else 0
        turns = self._workers[first:] + self._workers[:first]
        collectors = self._in_turn({worker: call_of(worker) for worker in turns})
        collect = functools.partial(self._collect, collectors)
        return _Collected(collect) if non_block else collect()
