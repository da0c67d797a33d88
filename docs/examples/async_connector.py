"""A KV connector that offloads prompts to pinned CPU memory, with asynchronous stores and loads.

It is written for vLLM 0.36 and models with one full-attention KV cache group. A comment that
names a kvconform rule marks code without which that rule breaks.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from itertools import count, takewhile

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Plan(KVConnectorMetadata):
    """What the scheduler asks of the workers in one step. A copy is a (GPU block, CPU slot)."""

    loads: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    stores: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    wait_for_stores: bool = False


@dataclass
class CompletedStores(KVConnectorWorkerMetadata):
    jobs: list[int]

    def aggregate(self, other):
        return CompletedStores(self.jobs + other.jobs)


class AsyncConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.block_size = vllm_config.cache_config.block_size
        self.ranks = vllm_config.parallel_config.world_size
        self.num_slots = vllm_config.kv_transfer_config.get_from_extra_config("cpu_blocks", 1024)
        self.free_slots = list(range(self.num_slots))
        self.index = OrderedDict()  # block hash -> slot, least recently used first
        self.requests, self.block_ids, self.first_hit = {}, {}, {}
        self.loading = {}  # request id -> the slots that it pins
        self.storing = {}  # job -> {block hash: (block, slot)}
        self.ranks_done, self.job_ids = Counter(), count()
        self.plan = Plan()

    # In the scheduler.

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        # This pins nothing, because vLLM may never schedule the request (lookup-repeatable).
        if request.sampling_params.skip_reading_prefix_cache:  # honours-cache-opt-out
            return 0, False
        first = self.first_hit[request.request_id] = num_computed_tokens // self.block_size
        hashes = request.block_hashes[first : (request.num_tokens - 1) // self.block_size]
        hits = len(list(takewhile(self.index.__contains__, hashes)))
        return hits * self.block_size, hits > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        name, block_ids = request.request_id, blocks.get_block_ids()[0]
        self.requests[name] = request
        self._touch(request)
        self._note_allocated(block_ids)
        if num_external_tokens:
            first = self.first_hit[name]  # load-what-was-granted: skip the GPU's own hit
            hits = slice(first, first + num_external_tokens // self.block_size)
            self.loading[name] = [self.index[key] for key in request.block_hashes[hits]]
            self.plan.loads[name] = list(zip(block_ids[hits], self.loading[name], strict=True))

    def build_connector_meta(self, scheduler_output):
        starts, cached = {}, scheduler_output.scheduled_cached_reqs
        for new in scheduler_output.scheduled_new_reqs:  # including those that resume
            starts[new.req_id] = new.num_computed_tokens
            self.block_ids[new.req_id] = list(new.block_ids[0])
        for name, start, added in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            starts[name] = start
            if added:
                self.block_ids[name] += added[0]
                self._note_allocated(added[0])
        for name, tokens in scheduler_output.num_scheduled_tokens.items():
            self._plan_store(self.requests[name], starts[name], starts[name] + tokens)
        plan, self.plan = self.plan, Plan()  # roles-share-nothing
        return plan

    def update_connector_output(self, connector_output):
        for name in connector_output.finished_recving or ():
            del self.loading[name]
        completed = connector_output.kv_connector_worker_meta
        for job in completed.jobs if completed else ():
            self.ranks_done[job] += 1
            if self.ranks_done[job] == self.ranks:  # publish-after-store
                del self.ranks_done[job]
                for key, (_, slot) in reversed(self.storing.pop(job).items()):
                    self.index[key] = slot

    def request_finished(self, request, block_ids):
        self._touch(request)
        for table in (self.requests, self.block_ids, self.first_hit):
            table.pop(request.request_id, None)  # it may end before it is looked up
        return False, None

    def has_pending_push_work(self):
        return bool(self.storing)  # keeps-engine-awake

    def reset_cache(self):
        if self.storing or self.loading:
            return False
        self.free_slots += self.index.values()
        self.index.clear()
        return True

    def _touch(self, request):
        for key in reversed(request.block_hashes):  # so that a prompt's end is evicted first
            if key in self.index:
                self.index.move_to_end(key)

    def _note_allocated(self, block_ids):
        """vLLM may hand a block to another request while a store still reads the block."""
        in_use = {block for copies in self.storing.values() for block, _ in copies.values()}
        self.plan.wait_for_stores |= not in_use.isdisjoint(block_ids)

    def _take_slot(self, request):
        if self.free_slots:
            return self.free_slots.pop()
        pinned = {slot for slots in self.loading.values() for slot in slots}
        own = set(request.block_hashes)
        victims = (key for key, slot in self.index.items() if slot not in pinned and key not in own)
        return self.index.pop(next(victims, None), None)

    def _plan_store(self, request, start, end):
        """Stores the prompt's blocks that this step fills (store-only-valid-kv)."""
        end, copies = min(end, request.num_prompt_tokens), {}
        first, last = start // self.block_size, end // self.block_size
        # With speculative tokens, the last full block may have no hash yet.
        for number, key in enumerate(request.block_hashes[first:last], first):
            if key in self.index or any(key in other for other in self.storing.values()):
                continue
            if (slot := self._take_slot(request)) is None:
                break
            copies[key] = self.block_ids[request.request_id][number], slot
        if copies:
            job = next(self.job_ids)
            self.storing[job], self.plan.stores[job] = copies, list(copies.values())

    # In each worker.

    def register_kv_caches(self, kv_caches):
        self.gpu = list(kv_caches.values())
        self.cpu = [
            torch.empty((self.num_slots, *cache.shape[1:]), dtype=cache.dtype, pin_memory=True)
            for cache in self.gpu
        ]
        self.load_stream, self.store_stream = torch.cuda.Stream(), torch.cuda.Stream()
        self.load_events, self.store_events = {}, {}

    def handle_preemptions(self, kv_connector_metadata):
        if kv_connector_metadata.wait_for_stores:
            torch.cuda.current_stream().wait_stream(self.store_stream)  # source-kept-until-read

    def start_load_kv(self, forward_context, **kwargs):
        for name, copies in self._get_connector_metadata().loads.items():
            self.load_stream.wait_stream(torch.cuda.current_stream())  # load-after-prior-access
            with torch.cuda.stream(self.load_stream):
                for gpu, cpu in zip(self.gpu, self.cpu, strict=True):
                    for block, slot in copies:
                        gpu[block].copy_(cpu[slot], non_blocking=True)
            self.load_events[name] = self.load_stream.record_event()

    def wait_for_save(self):
        for job, copies in self._get_connector_metadata().stores.items():
            self.store_stream.wait_stream(torch.cuda.current_stream())  # store-after-write
            with torch.cuda.stream(self.store_stream):
                for gpu, cpu in zip(self.gpu, self.cpu, strict=True):
                    for block, slot in copies:
                        cpu[slot].copy_(gpu[block], non_blocking=True)
            self.store_events[job] = self.store_stream.record_event()

    def get_finished(self, finished_req_ids):
        return None, set(_pop_completed(self.load_events))  # recv-after-data

    def build_connector_worker_meta(self):
        jobs = _pop_completed(self.store_events)
        return CompletedStores(jobs) if jobs else None

    def shutdown(self):
        if hasattr(self, "gpu"):  # no-leak-at-rest: no copy may run after this
            self.load_stream.synchronize()
            self.store_stream.synchronize()

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass


def _pop_completed(events):
    completed = [key for key, event in events.items() if event.query()]
    for key in completed:
        del events[key]
    return completed
