"""vLLM's own code that calls a worker's connector around the forward pass, for both runners."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvconform_adapters.vllm import compat, seams

if compat.HAS_V1_RUNNER:
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin


@functools.cache
def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


def _taken_by(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in _parameters(function)}


class V2Glue:
    def __init__(self, config: Any, layout: Any, connector: Any, caches: dict[str, Any]) -> None:
        arguments = _taken_by(ActiveKVConnector, kv_cache_config=layout, kv_caches_dict=caches)
        if "output_copy_stream" in _parameters(ActiveKVConnector):
            device = torch.get_device_module(config.device_config.device)
            arguments["output_copy_stream"] = device.Stream()
        self._glue = ActiveKVConnector(config, **arguments)

    def _call(self, method: str, releases: str, *arguments: Any) -> Any:
        function = seams.optional(self._glue, method, releases)
        return function and function(*arguments)

    def before_blocks_change(self, step: Any) -> None:
        """Older runners zero and copy blocks before they call any hook."""
        self._call("handle_preemptions", ">=0.36", step)

    def no_forward(self, step: Any) -> Any:
        output = self._glue.no_forward(step)
        self._checksums_of(output)()
        return output

    def _checksums_of(self, output: Any) -> Callable[[], object]:
        """Returns what waits for the KV checksums that the output carries."""
        pending = self._call("add_kv_checksums", ">=0.36", output)
        return getattr(pending, "get_output", lambda: None)

    @contextlib.contextmanager
    def forward(self, step: Any, inputs: Any, metadata: Any) -> Iterator[None]:
        known = {"input_batch": inputs, "attn_metadata": metadata}
        self._glue.pre_forward(step, **_taken_by(ActiveKVConnector.pre_forward, **known))
        yield
        self._call("finish_forward", ">=0.30")

    def after_sampling(self, step: Any, output: Any, has_drafter: bool) -> Any:
        """Returns what to call with the output when the engine takes it."""
        take_results = self._call("transfer_results_taker", ">=0.35")
        parameters = _parameters(ActiveKVConnector.post_forward)
        finished = step if "scheduler_output" in parameters else step.finished_req_ids
        if has_drafter and "defer_finalize" in parameters:  # until the drafter has written its KV
            output.kv_connector_output = self._glue.post_forward(finished, defer_finalize=True)
            self._glue.finalize_step()
        else:
            output.kv_connector_output = self._glue.post_forward(finished)
        wait_for_checksums = self._checksums_of(output)

        def finish(output: Any) -> None:
            wait_for_checksums()
            if take_results:
                take_results(output)

        return finish


class V1Glue:
    def __init__(self, config: Any, layout: Any, connector: Any, caches: dict[str, Any]) -> None:
        self._config, self._connector, self._mixin = config, connector, KVConnectorModelRunnerMixin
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
