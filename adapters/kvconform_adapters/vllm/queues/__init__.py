"""The worker role of vLLM's two CPU offloaders as copy queues, fed the metadata of a scheduler."""

from collections.abc import Collection, Iterable
from typing import Any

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
