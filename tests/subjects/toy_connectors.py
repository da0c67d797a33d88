"""Out-of-tree vLLM connectors, loaded through `kv_connector_module_path`."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile

from torch.multiprocessing import reductions
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class NeverLoads(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass


class ClaimsWithoutLoading(NeverLoads):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (request.num_tokens - 1 - num_computed_tokens) // 16 * 16, False


STORE = {}


@dataclass
class Moves(KVConnectorMetadata):
    loads: list = field(default_factory=list)
    saves: list = field(default_factory=list)


class DictConnector(NeverLoads):
    """Correct, synchronous, and with a store that outlives the engine. It saves the blocks of
    a prompt that one step computes, layer by layer."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.size, self.moves = vllm_config.cache_config.block_size, Moves()
        self.keys, self.local = {}, {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        keys = request.block_hashes[: (request.num_prompt_tokens - 1) // self.size]
        self.keys[request.request_id] = keys
        self.local[request.request_id] = first = num_computed_tokens // self.size
        if request.sampling_params.skip_reading_prefix_cache:
            return 0, False
        return self.size * len(list(takewhile(STORE.__contains__, keys[first:]))), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pairs = zip(self.keys[request.request_id], blocks.get_block_ids()[0], strict=False)
        first = self.local[request.request_id]
        self.moves.loads += list(pairs)[first : first + num_external_tokens // self.size]

    def build_connector_meta(self, scheduler_output):
        for new in scheduler_output.scheduled_new_reqs:
            end = new.num_computed_tokens + scheduler_output.num_scheduled_tokens[new.req_id]
            keys = self.keys[new.req_id][: end // self.size]
            self.moves.saves += zip(keys, new.block_ids[0], strict=False)
        moves, self.moves = self.moves, Moves()
        return moves

    def request_finished(self, request, block_ids):
        for table in (self.keys, self.local):
            table.pop(request.request_id, None)
        return False, None

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return True

    def register_kv_caches(self, kv_caches):
        self.caches = kv_caches

    def start_load_kv(self, forward_context, **kwargs):
        for key, block in self._get_connector_metadata().loads:
            for name, cache in self.caches.items():
                cache[block] = STORE[key][name].to(cache.device)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        for key, block in self._get_connector_metadata().saves:
            STORE.setdefault(key, {})[layer_name] = kv_layer[block].cpu()


class Picky(DictConnector):
    """Refuses small blocks and one policy, and hits only from 256 tokens."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        assert self.size % 16 == 0, "blocks must be a multiple of 16"
        if vllm_config.kv_transfer_config.kv_load_failure_policy != "fail":
            raise ValueError("only the policy fail is supported")

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        hit, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return hit if num_computed_tokens + hit >= 256 else 0, is_async


POOL = ThreadPoolExecutor(1)


class SharesAPool(DictConnector):
    """Its one worker thread serves every engine of the process, and it leaks another."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        threading.Thread(target=threading.Event().wait, name="forgotten").start()

    def wait_for_save(self):
        POOL.submit(int).result()


class AsksOverASocket(DictConnector):
    """Each step waits for an answer from a thread of its own, over a real socket."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.near, far = socket.socketpair()

        def echo():
            with far:
                while data := far.recv(1):
                    far.send(data)

        self.thread = threading.Thread(target=echo)
        self.thread.start()

    def wait_for_save(self):
        self.near.send(b"?")
        assert self.near.recv(1) == b"?"

    def shutdown(self):
        if self.role.name == "WORKER":
            self.near.close()
            self.thread.join()


class SharesDeviceMemory(NeverLoads):
    def register_kv_caches(self, kv_caches):
        self.handles = [reductions.reduce_tensor(cache) for cache in kv_caches.values()]


class ReadsTheShape(DictConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        model, parallel = self._vllm_config.model_config, self._vllm_config.parallel_config
        self.page = model.get_num_kv_heads(parallel) * model.get_head_size() * self.size
        self.page *= 1 if model.use_mla else 2
        self.layers = model.get_num_layers(parallel)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        assert (kv_layer[0].numel(), len(self.caches)) == (self.page, self.layers)
        assert len(attn_metadata.slot_mapping) == attn_metadata.num_actual_tokens
        super().save_kv_layer(layer_name, kv_layer, attn_metadata)


LOADS_FAIL = []


def fail_loads(on):
    LOADS_FAIL[:] = [True] * on


def empty_the_store():
    STORE.clear()


class NeedsAnEmptyStore(DictConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.was_empty = not STORE

    def start_load_kv(self, forward_context, **kwargs):
        assert self.was_empty
        super().start_load_kv(forward_context)


class HidesFailedLoads(DictConnector):
    def start_load_kv(self, forward_context, **kwargs):
        if not LOADS_FAIL:
            super().start_load_kv(forward_context)
