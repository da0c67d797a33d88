"""Turns the calls between vLLM's scheduler and its connector into events."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, supports_hma

from kvconform import trace
from kvconform.core import source
from kvconform.model.cache_layer import renumbered, renumbered_tables
from kvconform_adapters.tap import in_scheduler_hook
from kvconform_adapters.vllm import compat, seams
from kvconform_adapters.vllm.seams import tap

Hook = Callable[..., Any]
_ASKED_IN_EVERY_STEP = (
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
)


def _report_hook(connector: Any) -> Any:
    """The hook from which this connector's reports come."""
    hooks = [connector.get_finished, seams.optional(connector, "get_transfer_results", ">=0.30")]
    own = (hook for hook in hooks if hook and hook.__module__ != KVConnectorBase_V1.__module__)
    return next(own, hooks[0])


def _decisions(step: Any) -> str:
    """The parts of a scheduler output that a worker acts on."""
    cached = step.scheduled_cached_reqs
    new = [(r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs]
    running = cached.req_ids, cached.new_block_ids, cached.num_computed_tokens
    ended = step.finished_req_ids, step.preempted_req_ids
    return repr((step.num_scheduled_tokens, new, running, ended))


class Watcher:
    def __init__(
        self, scheduler: Any, worker_connector: Any, events: trace.Trace, first_block: int
    ) -> None:
        self._emit, self._first_block = events.emit, first_block
        self._lookups: dict[str, trace.LookedUp] = {}
        self._report_site = source.definition(_report_hook(worker_connector))
        connector = scheduler.connector
        self._lookup_site = source.definition(connector.get_num_new_matched_tokens)
        self._metadata_site = source.definition(connector.build_connector_meta)
        self._finish_site = source.definition(connector.request_finished)
        self._held_for_a_tail: set[str] = set()
        tap(connector, "get_num_new_matched_tokens", self._lookup)
        tap(connector, "update_state_after_alloc", self._grant)
        tap(connector, "build_connector_meta", self._build_metadata)
        tap(connector, "update_connector_output", self._report)
        finish = "request_finished_all_groups" if supports_hma(connector) else "request_finished"
        tap(connector, finish, self._finish)
        if seams.has(connector, "register_finished_partial_tail", ">=0.30"):
            tap(connector, "register_finished_partial_tail", self._register_tail)
        for hook in (*_ASKED_IN_EVERY_STEP, finish):
            tap(connector, hook, functools.partial(in_scheduler_hook, events, hook))
        # No hook tells of a preemption before the next step is built.
        tap(scheduler, "_preempt_request", self._preempt)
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

    def _lookup(
        self, hook: Hook, request: Any, num_computed_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        answer = hook(request, num_computed_tokens, *args, **kwargs)
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        hit, is_async = answer if is_pair else (repr(answer), False)
        name, site = request.request_id, self._lookup_site
        event = trace.LookedUp(name, request.num_tokens, num_computed_tokens, hit, is_async, site)
        self._lookups[name] = event
        self._emit(event)
        return answer

    def _grant(
        self,
        hook: Hook,
        request: Any,
        blocks: Any,
        num_external_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if num_external_tokens:
            lookup = self._lookups[request.request_id]
            counts = lookup.local_tokens, num_external_tokens
            tables = renumbered_tables(blocks.get_block_ids(), self._first_block)
            uncached = [[b.block_id for b in table if not b.block_hash] for table in blocks.blocks]
            uncached_tables = renumbered_tables(uncached, self._first_block)
            self._emit(
                trace.Granted(lookup.request, tables, *counts, lookup.is_async, uncached_tables)
            )
        return hook(request, blocks, num_external_tokens, *args, **kwargs)

    def _build_metadata(self, hook: Hook, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        before = _decisions(scheduler_output)
        metadata = hook(scheduler_output, *args, **kwargs)
        changed = _decisions(scheduler_output) != before
        self._emit(trace.MetadataBuilt(metadata, changed, self._metadata_site))
        return metadata

    def _report(self, hook: Hook, connector_output: Any, *args: Any, **kwargs: Any) -> Any:
        """A report counts as the scheduler sees it, after this hook, in which a connector may hold
        back a send until its request has finished."""
        failed = compat.failed_loads(connector_output)
        invalid_blocks = self._renumbered(connector_output.invalid_block_ids)
        try:
            return hook(connector_output, *args, **kwargs)
        finally:
            received, sent = connector_output.finished_recving, connector_output.finished_sending
            site = self._report_site
            self._emit(trace.Reported(site, received or (), sent or (), failed, invalid_blocks))

    def _register_tail(self, hook: Hook, request: Any, *args: Any, **kwargs: Any) -> Any:
        if holds := hook(request, *args, **kwargs):
            self._held_for_a_tail.add(request.request_id)
        return holds

    def _finish(self, hook: Hook, request: Any, *args: Any, **kwargs: Any) -> Any:
        answer, name = hook(request, *args, **kwargs), request.request_id
        holds = isinstance(answer, tuple | list) and any(answer[:1])  # else the scheduler raises
        held = holds or name in self._held_for_a_tail
        counts = request.num_tokens, request.num_computed_tokens
        self._emit(trace.Finished(name, *counts, held, self._finish_site))
        return answer

    def _preempt(self, hook: Hook, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._emit(trace.Preempted(request.request_id))
        return hook(request, *args, **kwargs)
