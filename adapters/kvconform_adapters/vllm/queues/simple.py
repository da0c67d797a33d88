"""SimpleCPUOffloadConnector's worker role as a copy queue."""

from collections.abc import Iterable
from typing import Any

from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata

from kvconform.protocols import Bench
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.queues import ConnectorQueue


class SimpleQueue(ConnectorQueue):
    def __init__(self, engine: VllmEngine, bench: Bench) -> None:
        super().__init__(engine, bench)
        self._loads: dict[int, list[str]] = {}

    def _metadata(self, **fields: Any) -> Any:
        return SimpleCPUOffloadMetadata(
            load_event_to_reqs=dict(self._loads),
            **seams.fields(SimpleCPUOffloadMetadata, "", **fields),
        )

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
