"""OffloadingConnector's worker role as a copy queue."""

from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    TransferJob,
)
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec

from kvconform.protocols import Bench
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.queues import ConnectorQueue


class OffloadingQueue(ConnectorQueue):
    def __init__(self, engine: VllmEngine, bench: Bench) -> None:
        super().__init__(engine, bench)
        self._submitted: set[int] = set()

    def _metadata(self, **fields: Any) -> Any:
        fields = {"load_jobs": {}, "store_jobs": {}} | fields
        return OffloadingConnectorMetadata(
            **seams.fields(OffloadingConnectorMetadata, "", **fields)
        )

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
