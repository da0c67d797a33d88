"""The worker role of vLLM's two CPU offloaders as copy queues, fed the metadata of a scheduler."""

from collections.abc import Collection, Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    TransferJob,
)
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata

from kvconform.protocols import Bench
from kvconform_adapters.vllm.engine import VllmEngine


class ConnectorQueue:
    """Each call is one worker step. Every step polls, so completions are kept until asked for."""

    def __init__(self, engine: VllmEngine, bench: Bench) -> None:
        self.kv_caches = [layer.tensor for layer in bench.model.layers]
        self._engine = engine
        self._connector = engine.workers[0].connector
        self._completed: list[int] = []

    def _step(self, metadata: Any) -> None:
        connector = self._connector
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        connector.wait_for_save()
        _, received = connector.get_finished(set())
        self._completed += self._jobs_in(received or (), connector.build_connector_worker_meta())
        connector.clear_connector_metadata()

    def _metadata(self) -> Any:
        """That of a step with nothing new."""
        raise NotImplementedError

    def _jobs_in(self, received: Iterable[str], worker_metadata: Any) -> Iterable[int]:
        raise NotImplementedError

    def poll(self) -> Collection[int]:
        self._step(self._metadata())
        completed, self._completed = self._completed, []
        return completed

    def shutdown(self) -> None:
        self._engine.shutdown()


class SimpleQueue(ConnectorQueue):
    def __init__(self, engine: VllmEngine, bench: Bench) -> None:
        super().__init__(engine, bench)
        self._loads: dict[int, list[str]] = {}

    def _metadata(self, **fields: Any) -> Any:
        return SimpleCPUOffloadMetadata(load_event_to_reqs=dict(self._loads), **fields)

    def _jobs_in(self, received: Iterable[str], worker_metadata: Any) -> Iterable[int]:
        stores = worker_metadata.completed_store_events if worker_metadata else ()
        return sorted([*map(int, received), *stores])

    def store(self, job: int, blocks: list[int], slots: list[int]) -> None:
        self._step(self._metadata(store_event=job, store_gpu_blocks=blocks, store_cpu_blocks=slots))

    def load(self, job: int, slots: list[int], blocks: list[int]) -> None:
        self._loads[job] = [str(job)]
        self._step(self._metadata(load_event=job, load_gpu_blocks=blocks, load_cpu_blocks=slots))

    def flush(self) -> None:
        self._step(self._metadata(need_flush=True))


class OffloadingQueue(ConnectorQueue):
    def __init__(self, engine: VllmEngine, bench: Bench) -> None:
        super().__init__(engine, bench)
        self._submitted: set[int] = set()

    def _metadata(self, **fields: Any) -> Any:
        return OffloadingConnectorMetadata(**{"load_jobs": {}, "store_jobs": {}} | fields)

    def _jobs_in(self, received: Iterable[str], worker_metadata: Any) -> Iterable[int]:
        return sorted(worker_metadata.completed_jobs) if worker_metadata else ()

    def store(self, job: int, blocks: list[int], slots: list[int]) -> None:
        self._submitted.add(job)
        transfer = TransferJob(str(job), _on_device(blocks), CPULoadStoreSpec(slots))
        self._step(self._metadata(store_jobs={job: transfer}))

    def load(self, job: int, slots: list[int], blocks: list[int]) -> None:
        self._submitted.add(job)
        transfer = TransferJob(str(job), CPULoadStoreSpec(slots), _on_device(blocks))
        self._step(self._metadata(load_jobs={job: transfer}))

    def flush(self) -> None:
        self._step(self._metadata(jobs_to_flush=set(self._submitted)))


def _on_device(blocks: list[int]) -> Any:
    return GPULoadStoreSpec(blocks, group_sizes=[len(blocks)], block_indices=[0])
