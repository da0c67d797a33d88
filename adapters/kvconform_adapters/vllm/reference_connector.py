"""The reference planner and event queue as a real vLLM connector.

It tells a connector's fault from the engine's, and an example for authors:
this file is all that vLLM's hooks ask of a connector beyond deciding and copying.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from kvconform_adapters.reference import parts_of
from kvconform_adapters.vllm import cache_specs, compat, seams
from kvconform_reference.config import NULL_BLOCK, Config, Group
from kvconform_reference.messages import Plan, Report, Step
from kvconform_reference.planner import OffloadPlanner
from kvconform_reference.request import Request

__all__ = ["ReferenceConnector", "parts_of"]


@dataclass
class PlanMetadata(KVConnectorMetadata):  # type: ignore[misc]
    plan: Plan
    runs_a_drafter: bool


@seams.stand_in
@dataclass
class EndedJobs(KVConnectorWorkerMetadata):  # type: ignore[misc]
    jobs: list[tuple[int, bool]] = field(default_factory=list)
    """From each rank on which a job has ended, whether it succeeded."""
    failed_loads: list[str] = field(default_factory=list)

    def aggregate(self, other: "EndedJobs") -> "EndedJobs":
        return EndedJobs(self.jobs + other.jobs, self.failed_loads + other.failed_loads)


class SchedulerSide:
    """Keeps the planner's view of each request in step with vLLM's."""

    def __init__(self, planner: OffloadPlanner, ranks: int) -> None:
        self.planner = planner
        self.ranks = ranks
        self.answers: defaultdict[int, list[bool]] = defaultdict(list)
        self.theirs: dict[str, Any] = {}
        self.ours: dict[str, Request] = {}
        self.local_hits: dict[str, int] = {}
        self.loading: set[str] = set()

    def mirror(self, request: Any) -> Request:
        name = request.request_id
        if name not in self.ours:
            self.theirs[name] = request
            self.ours[name] = Request(name, list(request.prompt_token_ids), request.max_tokens)
            adapter = request.lora_request and request.lora_request.lora_name
            images = [feature.identifier for feature in request.mm_features or ()]
            self.ours[name].tenant = request.cache_salt, adapter, *images
            self.ours[name].skips_cache = bool(request.sampling_params.skip_reading_prefix_cache)
        ours = self.ours[name]
        # New input replaces a session's last token.
        if request.num_prompt_tokens != ours.num_prompt:
            ours.tokens, ours.num_prompt = [], request.num_prompt_tokens
        ours.tokens += request.all_token_ids[len(ours.tokens) :]
        return ours

    def lookup(self, request: Any, num_local: int) -> tuple[int, bool]:
        self.local_hits[request.request_id] = num_local
        return self.planner.lookup(self.mirror(request), num_local)

    def grant(self, request: Any, tables: Any, num_external: int) -> None:
        ours = self.mirror(request)
        ours.block_tables, ours.num_computed = [list(table) for table in tables], 0
        # The hook comes again, with no lookup before it, when a loaded request starts to run.
        if (num_local := self.local_hits.pop(ours.id, None)) is not None:
            self.planner.grant(ours, num_local, num_external)
        if num_external and not self.planner.config.sync_load:
            self.loading.add(ours.id)

    def build_plan(self, output: Any) -> Plan:
        step = Step(new_blocks={b for load in self.planner.plan.loads for b in load.blocks})
        for copy in compat.block_copies(output):
            step.new_blocks.add(copy.dst_block_id)  # a copy on write, which no block table names
        for name in output.preempted_req_ids or ():
            if name in self.ours:  # its blocks are gone, so nothing may be stored when it ends
                self.ours[name].num_computed = 0
        starts = {}
        for new in output.scheduled_new_reqs:
            starts[new.req_id] = new.num_computed_tokens
            self.ours[new.req_id].block_tables = [list(table) for table in new.block_ids]
            step.new_blocks.update(*new.block_ids)
        cached = output.scheduled_cached_reqs
        starts.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for name, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self.ours[name].block_tables, added or (), strict=False):
                table += blocks
                step.new_blocks.update(blocks)
        for name, count in output.num_scheduled_tokens.items():
            request = self.mirror(self.theirs[name])
            self.forget_freed_blocks(request, starts[name])
            request.num_computed = starts[name] + count
            step.work[name] = range(starts[name], request.num_computed)
            step.block_tables[name] = request.block_tables
        return self.planner.build_plan(step)

    def forget_freed_blocks(self, request: Request, num_computed: int) -> None:
        """vLLM frees the blocks that have left a window, and tells no connector."""
        for group, table in zip(self.planner.config.groups, request.block_tables, strict=True):
            first_live = min(group.first_live_block(num_computed), len(table))
            table[:first_live] = [NULL_BLOCK] * first_live

    def update(self, output: Any) -> None:
        self.loading -= output.finished_recving or set()
        ended = output.kv_connector_worker_meta or EndedJobs()
        report = Report(failed=ended.failed_loads)
        for job, succeeded in ended.jobs:
            self.answers[job].append(succeeded)
            if len(self.answers[job]) == self.ranks:
                report.jobs[job] = all(self.answers.pop(job))
        self.planner.update(report)

    def finish(self, request: Any, tables: Any) -> bool:
        ours = self.mirror(request)
        ours.block_tables = [list(table) for table in tables]
        # A preempted request has no blocks, and may end before any step has listed it as such.
        # The last token's slot may hold a rejected draft.
        known = max(ours.num_prompt, len(ours.tokens) - 1)
        ours.num_computed = min(ours.num_computed, request.num_computed_tokens, known)
        for table in (self.ours, self.theirs, self.local_hits):
            table.pop(ours.id, None)
        return self.planner.finish(ours, ours.id in self.loading)


def _group(theirs: Any) -> Group:
    kind = cache_specs.kind_of(theirs) or {}
    return Group(
        cache_specs.block_size_of(theirs),
        window=kind.get("window"),
        is_state="state" in kind,
        attention_chunk=kind.get("attention_chunk"),
        is_cached="circular" not in kind,
    )


def _planner_config(vllm_config: Any, kv_cache_config: Any) -> Config:
    extra = vllm_config.kv_transfer_config.kv_connector_extra_config
    return Config(
        groups=tuple(map(_group, kv_cache_config.kv_cache_groups)),
        device_blocks=kv_cache_config.num_blocks,
        host_blocks=extra.get("host_blocks", 512),
        token_budget=vllm_config.scheduler_config.max_num_batched_tokens,
        max_running=vllm_config.scheduler_config.max_num_seqs,
        offload_decode=extra.get("offload_decode", False),
        sync_load=extra.get("sync_load", False),
    )


@seams.stand_in
class ReferenceConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any, **more: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config, **more)
        self.config = _planner_config(vllm_config, kv_cache_config)
        self.parts = parts_of(vllm_config.kv_transfer_config.get_from_extra_config("variant", ""))
        self.scheduler = SchedulerSide(
            self.parts.planner(self.config), vllm_config.parallel_config.world_size
        )
        self.worker: Any = None
        self.plan, self.report = Plan(), Report()
        self.has_a_drafter, self.runs_a_drafter = bool(vllm_config.speculative_config), False
        self.load_blocks: dict[str, list[int]] = {}
        self.invalid_blocks: set[int] = set()

    # In the scheduler's process.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        return self.scheduler.lookup(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.grant(request, blocks.get_block_ids(), num_external_tokens)

    supports_load_range = True

    def update_state_after_alloc_for_range(
        self, request: Any, blocks: Any, load_range: Any
    ) -> None:
        """Within a MultiConnector, the connectors before this one load the earlier tokens."""
        self.scheduler.local_hits[request.request_id] = load_range.start_token
        self.scheduler.grant(request, blocks.get_block_ids(), load_range.num_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> PlanMetadata:
        runs_a_drafter = self.has_a_drafter and scheduler_output.total_num_scheduled_tokens > 0
        return PlanMetadata(self.scheduler.build_plan(scheduler_output), runs_a_drafter)

    def update_connector_output(self, connector_output: Any) -> None:
        self.scheduler.update(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.scheduler.finish(request, block_ids), None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def has_pending_push_work(self) -> bool:
        return self.scheduler.planner.has_pending_work()

    def reset_cache(self) -> bool:
        self.scheduler.planner.reset()
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        # Groups share their tensors, and a block belongs to one group at a time. Of the caches that
        # begin at one address, the one with the largest pages is kept.
        pages = sorted(map(cache_specs.as_pages, kv_caches.values()), key=torch.Tensor.numel)
        distinct = {cache.data_ptr(): cache for cache in pages}.values()
        # A block may be several of the attention kernel's.
        blocks = self.config.device_blocks
        caches = [c if len(c) == blocks else c.unflatten(0, (blocks, -1)) for c in distinct]
        queue = self.parts.queue(caches, self.config.host_blocks)
        self.worker = self.parts.worker(queue, self.config.sync_load)

    def handle_preemptions(self, kv_connector_metadata: PlanMetadata) -> None:
        """Flushes the stores of blocks that this step reuses. It is no place for loads, since
        the runner may zero their blocks afterwards."""
        self.plan = kv_connector_metadata.plan
        self.runs_a_drafter = kv_connector_metadata.runs_a_drafter
        self.worker.before_forward(replace(self.plan, loads=[]))

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.load_blocks.update({load.request: load.blocks for load in self.plan.loads})
        self.worker.before_forward(replace(self.plan, flush=False))

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, *args: Any, **kwargs: Any) -> None: ...

    def wait_for_save(self) -> None:
        """Only this hook comes after a drafter has written its KV. It cannot start all stores,
        since some releases skip it in a step with no tokens."""
        if self.runs_a_drafter:
            self.worker.start_stores(self.plan)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        if not self.runs_a_drafter:
            self.worker.start_stores(self.plan)
        self.report = report = self.worker.report()
        ended = self.load_blocks.keys() if self.config.sync_load else report.received
        loaded = {request: self.load_blocks.pop(request, []) for request in list(ended)}
        if self.config.sync_load or not compat.REPORTS_FAILED_REQUESTS:
            self.invalid_blocks = {b for request in report.failed for b in loaded.get(request, ())}
        return set(report.sent), set(report.received)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

        sent, received = self.get_finished(finished_req_ids)
        failed = set() if self.config.sync_load else set(self.report.failed)
        return KVConnectorTransferResults(sent, received, failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.invalid_blocks

    def build_connector_worker_meta(self) -> EndedJobs | None:
        jobs = list(self.report.jobs.items())
        return EndedJobs(jobs, self.report.failed) if jobs else None

    def shutdown(self) -> None:
        if self.worker:
            self.worker.queue.shutdown()


seams.require_overridden(
    ReferenceConnector,
    has_pending_push_work=">=0.26",
    get_transfer_results=">=0.30",
    supports_load_range=">=0.36",
    update_state_after_alloc_for_range=">=0.36",
)
