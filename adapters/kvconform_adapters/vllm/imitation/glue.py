"""vLLM's own code that calls a worker's connector around the forward pass, for both runners."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvconform_adapters.vllm import compat


class V2Glue:
    def __init__(self, config: Any, connector: Any, caches: dict[str, Any]) -> None:
        self._glue = ActiveKVConnector(config, caches)

    def before_blocks_change(self, step: Any) -> None:
        """This runner zeroes and copies blocks before it calls any hook."""

    def no_forward(self, step: Any) -> Any:
        return self._glue.no_forward(step)

    @contextlib.contextmanager
    def forward(self, step: Any, inputs: Any, metadata: Any) -> Iterator[None]:
        compat.pre_forward(self._glue, step, inputs, metadata)
        yield
        compat.optional_hook(self._glue, "finish_forward")()

    def after_sampling(self, step: Any, output: Any, has_drafter: bool) -> Any:
        """Returns what to call with the output when the engine takes it, if anything."""
        take_results = compat.optional_hook(self._glue, "transfer_results_taker")()
        output.kv_connector_output = compat.post_forward(self._glue, step, has_drafter)
        return take_results


class V1Glue:
    def __init__(self, config: Any, connector: Any, caches: dict[str, Any]) -> None:
        self._config, self._connector, self._mixin = config, connector, compat.v1_runner_mixin()
        connector.register_kv_caches(caches)
        connector.set_host_xfer_buffer_ops(copy_kv_blocks)

    def before_blocks_change(self, step: Any) -> None:
        self._connector.handle_preemptions(step.kv_connector_metadata)

    def no_forward(self, step: Any) -> Any:
        return self._mixin.kv_connector_no_forward(step, self._config)

    @contextlib.contextmanager
    def forward(self, step: Any, inputs: Any, metadata: Any) -> Iterator[None]:
        with self._mixin.maybe_get_kv_connector_output(step) as self._output:
            yield

    def after_sampling(self, step: Any, output: Any, has_drafter: bool) -> Any:
        output.kv_connector_output = self._output
        return None
