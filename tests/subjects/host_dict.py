"""A correct host tier that shares no code with vLLM's or the reference, and copies as people do."""

from collections import OrderedDict
from copy import copy
from itertools import takewhile

import torch
from toy_connectors import Moves, NeverLoads


class HostDict(NeverLoads):
    """The scheduler keeps the keys in order of use. The worker gathers all layers of a block in a
    fresh tensor on the device, whose memory torch then uses again."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.size = vllm_config.cache_config.block_size
        self.room = vllm_config.kv_transfer_config.get_from_extra_config("blocks", 64)
        self.resident, self.moves = OrderedDict(), Moves()
        self.requests, self.local, self.tables, self.pages = {}, {}, {}, {}

    def keys(self, name):
        request = self.requests[name]
        return request.block_hashes[: request.num_prompt_tokens // self.size]

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        name, first = request.request_id, num_computed_tokens // self.size
        self.requests[name], self.local[name] = request, first
        if request.sampling_params.skip_reading_prefix_cache:
            return 0, False
        wanted = self.keys(name)[first : (request.num_tokens - 1) // self.size]
        return self.size * len(list(takewhile(self.resident.__contains__, wanted))), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pairs = zip(self.keys(request.request_id), blocks.get_block_ids()[0], strict=False)
        first = self.local[request.request_id]
        self.moves.loads += list(pairs)[first : first + num_external_tokens // self.size]

    def build_connector_meta(self, scheduler_output):
        running = scheduler_output.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            self.tables[name] += added[0] if added else []
        for new in scheduler_output.scheduled_new_reqs:
            starts[new.req_id] = new.num_computed_tokens
            self.tables[new.req_id] = list(new.block_ids[0])
        for name, count in scheduler_output.num_scheduled_tokens.items():
            self.use(name, min((starts[name] + count) // self.size, self.room))
        moves, self.moves = self.moves, Moves()
        return moves

    def use(self, name, blocks):
        for key, block in reversed(
            [*zip(self.keys(name)[:blocks], self.tables[name], strict=False)]
        ):
            if key not in self.resident:
                self.moves.saves.append((key, block))
            self.resident[key] = None
            self.resident.move_to_end(key)
        while len(self.resident) > self.room:
            self.resident.popitem(last=False)

    def register_kv_caches(self, kv_caches):
        self.caches = list(kv_caches.values())

    def start_load_kv(self, forward_context, **kwargs):
        for key, block in self._get_connector_metadata().loads:
            for cache, page in zip(self.caches, self.pages[key], strict=True):
                cache[block] = page.to(cache.device)

    def wait_for_save(self):
        for key, block in self._get_connector_metadata().saves:
            self.pages[key] = torch.stack([self.read(cache[block]) for cache in self.caches]).cpu()

    def read(self, page):
        return page


class ReadsKeysAndValuesApart(HostDict):
    def read(self, page):
        return torch.cat([half.clone() for half in page.chunk(2, dim=-1)], dim=-1)


class CountsAUseOnlyOnce(HostDict):
    def use(self, name, blocks):
        if any(key not in self.resident for key in self.keys(name)[:blocks]):
            super().use(name, blocks)


class ForgetsWhatTheDeviceServed(HostDict):
    def use(self, name, blocks):
        if not self.local[name]:
            super().use(name, blocks)


class EvictsAPromptsStartFirst(HostDict):
    def use(self, name, blocks):
        super().use(name, blocks)
        for key in filter(self.resident.__contains__, self.keys(name)[:blocks]):
            self.resident.move_to_end(key)


class KnowsOnlyTheFirstTurn(HostDict):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return super().get_num_new_matched_tokens(copy(request), num_computed_tokens)


class NeverGivesUpItsFirstBlock(HostDict):
    def use(self, name, blocks):
        first = next(iter(self.resident), None)
        self.pinned = getattr(self, "pinned", None) or first
        super().use(name, blocks)
        if self.pinned and self.pinned not in self.resident:
            self.resident.popitem(last=False)
            self.resident[self.pinned] = None
