"""vLLM's real `EngineCore` with a connector in both roles, watched through its hooks."""

import json
import zlib
from collections.abc import Collection
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from kvconform import trace
from kvconform.core import garbage
from kvconform.core.setups import EngineSetup
from kvconform.harness import census
from kvconform.protocols import Bench, Output, Prompt
from kvconform_adapters.vllm import images, platform, ranks, seams
from kvconform_adapters.vllm.choice_of_worker import worker_for
from kvconform_adapters.vllm.executor import InProcessExecutor
from kvconform_adapters.vllm.watcher import Watcher
from kvconform_adapters.vllm.worker import Placement

_UNUSED_TOKENS = 8


def _supports_sleep_mode(connector: Any, transfer_config: Any) -> bool:
    """vLLM refuses to start with sleep mode if the connector says no, or raises."""
    ask = seams.optional(connector, "supports_sleep_mode", ">=0.33")
    try:
        return not ask or bool(ask(transfer_config))
    except ValueError:
        return False


def census_of(connectors: list[Any]) -> trace.Census:
    return census.take(connectors, platform.is_a_connectors)


class VllmEngine:
    def __init__(
        self,
        config: Any,
        setup: EngineSetup,
        bench: Bench,
        placement: Placement,
        collects_stats: bool,
    ) -> None:
        worker, world = worker_for(setup, bench), ranks.World(setup, bool(placement.first_rank))
        self.workers = [
            worker(config, world, bench, placement, rank) for rank in range(setup.workers)
        ]
        self.config = config
        self.hand_offs: dict[str, dict[str, Any]] = {}
        """The `kv_transfer_params` with which requests have finished."""
        executor = InProcessExecutor(self.workers, bench)
        try:
            with garbage.ignoring_calls_to_collect():
                self._core = EngineCore(config, executor.start, collects_stats)
        except Exception:
            executor.shutdown()
            raise
        self._scheduler = self._core.scheduler
        self.connectors = [self._scheduler.connector, *(each.connector for each in self.workers)]
        self.can_sleep = _supports_sleep_mode(self._scheduler.connector, config.kv_transfer_config)
        self._arrivals, self._first_block = 0, placement.first_block
        Watcher(self._scheduler, self.workers[0].connector, bench.trace, self._first_block)

    def submit(self, prompt: Prompt, kv_transfer_params: dict[str, Any] | None = None) -> None:
        self._arrivals += 1
        # One that stops at a token takes the scheduler by surprise, with a further step in flight.
        stops = prompt.stop_token is not None
        parameters = SamplingParams(
            max_tokens=prompt.max_tokens + _UNUSED_TOKENS * stops,
            stop_token_ids=[prompt.stop_token] if stops else None,
            ignore_eos=True,
            extra_args=kv_transfer_params and {"kv_transfer_params": kv_transfer_params},
            skip_reading_prefix_cache=prompt.skips_cache,
        )
        name = prompt.adapter
        adapter = name and LoRARequest(name, 1 + zlib.crc32(name.encode()) % 9973, f"/{name}")
        self._core.add_request(
            Request(
                prompt.request,
                list(prompt.tokens),  # a connector may cut it short
                parameters,
                None,
                arrival_time=float(self._arrivals),
                lora_request=adapter,
                cache_salt=prompt.salt,
                mm_features=images.features(prompt.image) if prompt.image else None,
                priority=prompt.priority,
                block_hasher=self._core.request_block_hasher,
                resumable=prompt.streams,
            )
        )

    def append(self, prompt: Prompt) -> None:
        self.submit(prompt._replace(image=None))  # vLLM knows the session by its id

    def set_paused(self, paused: bool) -> None:
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL if paused else PauseState.UNPAUSED)

    def synchronize(self) -> None:
        torch.accelerator.synchronize()

    def set_asleep(self, asleep: bool) -> None:
        if asleep:
            self._core.model_executor.sleep()
        else:
            self._core.wake_up()

    def step(self, aborting: str | None = None) -> list[Output]:
        if not self.workers[0].is_entered:  # another engine has run since
            self.workers[0].enter()
        if aborting:
            self._core.aborts_queue.put([aborting])
        by_client, model_executed = self._core.step_fn()
        self._core.post_step(model_executed)
        outputs = [output for batch in (by_client or {}).values() for output in batch.outputs]
        for output in outputs:
            if output.kv_transfer_params:  # through JSON, as a proxy passes them on
                text = json.dumps(output.kv_transfer_params, default=repr)
                self.hand_offs[output.request_id] = json.loads(text)
        return [Output(o.request_id, o.new_token_ids, o.finish_reason is not None) for o in outputs]

    def abort(self, request: str, error: bool) -> None:
        if error:
            self._scheduler.finish_requests(request, RequestStatus.FINISHED_ERROR)
        else:
            self._core.abort_requests([request])

    def reset(self, external: bool, running: bool) -> bool:
        try:
            return bool(self._core.reset_prefix_cache(running, external))
        # Two refusals, which reach only the caller: by a connector that has no reset, and by the
        # engine while a transfer holds blocks.
        except NotImplementedError:
            return False
        except RuntimeError as error:
            if "Failed to reset KV cache" not in str(error):
                raise
            return False

    def census(self) -> trace.Census:
        return census_of(self.connectors)

    def has_work(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def requests(self) -> Collection[str]:
        return list(self._scheduler.requests)

    def used_blocks(self) -> Collection[int]:
        pool = self._scheduler.kv_cache_manager.block_pool
        free = {block.block_id for block in pool.free_block_queue.get_all_free_blocks()}
        used = set(range(trace.NULL_BLOCK + 1, pool.num_gpu_blocks)) - free
        return [self._first_block + block for block in used]

    def shutdown(self) -> None:
        # Not the engine's own shutdown, which also collects garbage and tears down process groups.
        self._core.model_executor.shutdown()
        self._scheduler.shutdown()
