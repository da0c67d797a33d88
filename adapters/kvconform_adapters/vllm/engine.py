"""vLLM's real `EngineCore` with a connector in both roles, watched through its hooks."""

import functools
import json
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from kvconform import trace
from kvconform.core import source
from kvconform.core.setups import EngineSetup
from kvconform.model.cache_layer import renumbered, renumbered_tables
from kvconform.protocols import Bench, Output, Prompt
from kvconform_adapters.tap import tap
from kvconform_adapters.vllm import compat, images
from kvconform_adapters.vllm.choice_of_worker import worker_for
from kvconform_adapters.vllm.executor import InProcessExecutor
from kvconform_adapters.vllm.worker import Placement

Hook = Callable[..., Any]
_UNUSED_TOKENS = 8


def _decisions(step: Any) -> str:
    """The parts of a scheduler output that a worker acts on."""
    cached = step.scheduled_cached_reqs
    new = [(r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs]
    running = cached.req_ids, cached.new_block_ids, cached.num_computed_tokens
    ended = step.finished_req_ids, step.preempted_req_ids
    return repr((step.num_scheduled_tokens, new, running, ended))


class _Watcher:
    def __init__(
        self, scheduler: Any, worker_connector: Any, events: trace.Trace, first_block: int
    ) -> None:
        self._emit, self._first_block = events.emit, first_block
        self._lookups: dict[str, trace.LookedUp] = {}
        self._report_site = source.definition(compat.report_hook(worker_connector))
        connector = scheduler.connector
        self._lookup_site = source.definition(connector.get_num_new_matched_tokens)
        self._metadata_site = source.definition(connector.build_connector_meta)
        tap(connector, "get_num_new_matched_tokens", self._lookup)
        tap(connector, "update_state_after_alloc", self._grant)
        tap(connector, "build_connector_meta", self._build_metadata)
        tap(connector, "update_connector_output", self._report)
        # On the scheduler: it knows which finish hook the connector has, and tells no connector
        # of a preemption until the next step.
        tap(scheduler, "_connector_finished", self._finish)
        tap(scheduler, "_preempt_request", self._preempt)
        self._finish_site = source.definition(connector.request_finished)
        if events.wants_callers:
            pool = scheduler.kv_cache_manager.block_pool
            tap(pool, "free_blocks", self._free)
            tap(pool, "get_new_blocks", self._hand_out)

    def _renumbered(self, blocks: Iterable[int]) -> list[int]:
        return [renumbered(block, self._first_block) for block in blocks]

    def _free(self, hook: Hook, blocks: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = list(blocks)
        answer = hook(blocks, *args, **kwargs)
        freed = [block.block_id for block in blocks if not block.ref_cnt]
        self._emit(trace.ChangedHands(self._renumbered(freed), True, source.callers()))
        return answer

    def _hand_out(self, hook: Hook, *args: Any, **kwargs: Any) -> Any:
        blocks = hook(*args, **kwargs)
        self._emit(
            trace.ChangedHands(
                self._renumbered(b.block_id for b in blocks), False, source.callers()
            )
        )
        return blocks

    def _lookup(self, hook: Hook, request: Any, num_computed_tokens: int) -> Any:
        answer = hook(request, num_computed_tokens)
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        hit, is_async = answer if is_pair else (repr(answer), False)
        name, site = request.request_id, self._lookup_site
        event = trace.LookedUp(name, request.num_tokens, num_computed_tokens, hit, is_async, site)
        self._lookups[name] = event
        self._emit(event)
        return answer

    def _grant(self, hook: Hook, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        if num_external_tokens:
            lookup = self._lookups[request.request_id]
            counts = lookup.local_tokens, num_external_tokens
            tables = renumbered_tables(blocks.get_block_ids(), self._first_block)
            self._emit(trace.Granted(lookup.request, tables, *counts, lookup.is_async))
        return hook(request, blocks, num_external_tokens)

    def _build_metadata(self, hook: Hook, scheduler_output: Any) -> Any:
        before = _decisions(scheduler_output)
        metadata = hook(scheduler_output)
        changed = _decisions(scheduler_output) != before
        self._emit(trace.MetadataBuilt(metadata, changed, self._metadata_site))
        return metadata

    def _report(self, hook: Hook, output: Any) -> Any:
        self._emit(
            trace.Reported(
                self._report_site,
                received=output.finished_recving or (),
                sent=output.finished_sending or (),
                failed=compat.failed_loads(output),
                invalid_blocks=self._renumbered(output.invalid_block_ids),
            )
        )
        return hook(output)

    def _finish(self, hook: Hook, request: Any) -> Any:
        answer = hook(request)
        counts = request.num_tokens, request.num_computed_tokens
        self._emit(trace.Finished(request.request_id, *counts, bool(answer[0]), self._finish_site))
        return answer

    def _preempt(self, hook: Hook, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._emit(trace.Preempted(request.request_id))
        return hook(request, *args, **kwargs)


class VllmEngine:
    def __init__(
        self,
        config: Any,
        setup: EngineSetup,
        bench: Bench,
        placement: Placement,
        collects_stats: bool,
    ) -> None:
        worker = worker_for(setup, bench)
        self.workers = [
            worker(config, setup, bench, placement, rank) for rank in range(setup.workers)
        ]
        self.hand_offs: dict[str, dict[str, Any]] = {}
        """The `kv_transfer_params` with which requests have finished."""
        executor = functools.partial(InProcessExecutor, self.workers, bench)
        try:
            self._core = EngineCore(config, executor, collects_stats)
        except Exception:
            self._stop_workers()
            raise
        self._scheduler = self._core.scheduler
        self.connectors = [self._scheduler.connector, *(each.connector for each in self.workers)]
        self._arrivals, self._first_block = 0, placement.first_block
        _Watcher(self._scheduler, self.workers[0].connector, bench.trace, self._first_block)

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
        self._core.collective_rpc("synchronize_device")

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
        self._stop_workers()
        self._scheduler.shutdown()

    def _stop_workers(self) -> None:
        for worker in reversed(self.workers):
            worker.shutdown()
