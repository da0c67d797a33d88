"""Out-of-tree vLLM connectors, loaded through `kv_connector_module_path`."""

from dataclasses import dataclass, field
from itertools import takewhile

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
        self.size, self.local, self.moves = vllm_config.cache_config.block_size, {}, Moves()

    def keys(self, tokens):
        return [tuple(tokens[:end]) for end in range(self.size, len(tokens) + 1, self.size)]

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self.local[request.request_id] = first = num_computed_tokens // self.size
        keys = self.keys(request.prompt_token_ids[:-1])[first:]
        return self.size * len(list(takewhile(STORE.__contains__, keys))), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pairs = zip(self.keys(request.prompt_token_ids), blocks.get_block_ids()[0], strict=False)
        first = self.local[request.request_id]
        self.moves.loads += list(pairs)[first : first + num_external_tokens // self.size]

    def build_connector_meta(self, scheduler_output):
        for new in scheduler_output.scheduled_new_reqs:
            end = new.num_computed_tokens + scheduler_output.num_scheduled_tokens[new.req_id]
            keys = self.keys(new.prompt_token_ids[:end])
            self.moves.saves += zip(keys, new.block_ids[0], strict=False)
        moves, self.moves = self.moves, Moves()
        return moves

    def register_kv_caches(self, kv_caches):
        self.caches = kv_caches

    def start_load_kv(self, forward_context, **kwargs):
        for key, block in self._get_connector_metadata().loads:
            for name, cache in self.caches.items():
                cache[block] = STORE[key][name].to(cache.device)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        for key, block in self._get_connector_metadata().saves:
            STORE.setdefault(key, {})[layer_name] = kv_layer[block].cpu()
