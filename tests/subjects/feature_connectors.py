"""Connectors that each have a fault which only one layout or action brings out."""

import dataclasses
import logging
import os
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.connector import (
    MooncakeStoreConnector,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvconform_adapters.vllm import cache_specs
from kvconform_adapters.vllm.reference_connector import ReferenceConnector
from kvconform_reference.config import Group


class _Copies(ReferenceConnector):
    def register_kv_caches(self, kv_caches):
        parts = {name: self.part_of(name, cache) for name, cache in kv_caches.items()}
        super().register_kv_caches({name: p for name, p in parts.items() if p is not None})


class ForgetsTheIndexer(_Copies):
    def part_of(self, name, cache):
        return None if "indexer" in name else cache


class ForgetsTheScales(_Copies):
    def part_of(self, name, cache):
        return cache[..., :-8] if cache.dtype == torch.int8 else cache


class TakesKernelBlocksForBlocks(_Copies):
    def part_of(self, name, cache):
        return cache[: self.config.device_blocks]


class TakesStagesForEqual(_Copies):
    def part_of(self, name, cache):
        config = self._vllm_config
        layers = config.model_config.hf_text_config.num_hidden_layers
        self.seen = getattr(self, "seen", 0) + 1
        return (
            cache if self.seen <= layers // config.parallel_config.pipeline_parallel_size else None
        )


class TakesChunksForOneBlock(ReferenceConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        object.__setattr__(self.config, "groups", tuple(map(self.instead_of, self.config.groups)))

    def instead_of(self, group):
        return Group(group.block_size, window=group.block_size) if group.attention_chunk else group


class HitsTheWholePrompt(ReferenceConnector):
    """vLLM then computes the last token again, which needs what a circular buffer held."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        ours = self.scheduler.mirror(request)
        ours.tokens.append(0)
        answer = super().get_num_new_matched_tokens(request, num_computed_tokens)
        ours.tokens.pop()
        return answer


class AssertsThatNoGroupIsChunked(ReferenceConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        assert not any(
            "attention_chunk" in cache_specs.kind_of(g) for g in kv_cache_config.kv_cache_groups
        )


class AssertsNoDrafts(ReferenceConnector):
    """Only with several groups, so that probing does not learn of it."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        assert len(kv_cache_config.kv_cache_groups) == 1 or not vllm_config.speculative_config


class KeepsASessionsLastToken(ReferenceConnector):
    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if ours := self.scheduler.ours.get(request.request_id):
            ours.num_prompt = request.num_prompt_tokens
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output):
        for theirs in list(self.scheduler.theirs.values()):
            self.scheduler.mirror(theirs)
        return super().build_connector_meta(scheduler_output)


class ForgetsItsCachesInSleep(ReferenceConnector):
    registered = frozenset({"kv"})

    def unregister_kv_caches(self):
        self.registered = frozenset()

    def start_load_kv(self, forward_context, **kwargs):
        assert "kv" in self.registered
        super().start_load_kv(forward_context, **kwargs)


class RemovesItsFileOnlyAtShutdown(ReferenceConnector):
    file = None

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.file = Path("/dev/shm", f"mine-{self._vllm_config.kv_transfer_config.engine_id}")
        self.file.write_bytes(bytes(64))

    def shutdown(self):
        super().shutdown()
        if self.file:
            self.file.unlink()


class RemovesOlderFiles(RemovesItsFileOnlyAtShutdown):
    def register_kv_caches(self, kv_caches):
        for older in Path("/dev/shm").glob(f"mine-kvconform-{os.getpid()}-*"):
            older.unlink()
        super().register_kv_caches(kv_caches)


class KeepsAStateWithoutItsPartialBlock(SimpleCPUOffloadConnector):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.scheduler_manager:
            self.scheduler_manager._find_partial_tail_source = lambda *args: None


class LooksAtNoFreeBlock(SimpleCPUOffloadConnector):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.scheduler_manager:
            self.scheduler_manager._target_free = 0


class CopiesEachBlockTwice(SimpleCPUOffloadConnector):
    def build_connector_meta(self, scheduler_output):
        plan = super().build_connector_meta(scheduler_output)
        twice = {key: getattr(plan, key) * 2 for key in ("store_gpu_blocks", "store_cpu_blocks")}
        return dataclasses.replace(plan, **twice)


class PinsEachHitTwice(SimpleCPUOffloadConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens, *args, **kwargs):
        super().get_num_new_matched_tokens(request, num_computed_tokens)
        self.scheduler_manager._pending_cpu_hits.pop(request.request_id, None)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)


class RefusesEveryReset(SimpleCPUOffloadConnector):
    def reset_cache(self):
        return False


class ReadsNoFileAfterAReset(OffloadingConnector):
    def reset_cache(self):
        self.connector_scheduler.manager.on_reset_flushed = lambda: None
        return super().reset_cache()


class RegistersOnlyOnce(MooncakeStoreConnector):
    def unregister_kv_caches(self):
        pass

    def restore_kv_caches(self):
        pass


class LooksUpOneRank(MooncakeStoreConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        worker = self.connector_worker
        worker._lookup_key_prefixes = tuple(each[:1] for each in worker._lookup_key_prefixes)


class SaysThatItCannotSleep(ForgetsItsCachesInSleep):
    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config):
        return False


class StoresNoVictim(OffloadingConnector):
    def build_connector_meta(self, scheduler_output):
        without_victims = dataclasses.replace(scheduler_output, preempted_req_ids=set())
        return super().build_connector_meta(without_victims)


class ReadsPastTheLease(NixlConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.connector_worker._is_remote_read_expired = lambda meta: False


class HidesFailedReads(NixlConnector):
    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving.clear()
        return results

    def get_block_ids_with_load_errors(self):
        super().get_block_ids_with_load_errors()
        return set()


class _AltersItsHandOff(NixlConnector):
    def request_finished_all_groups(self, request, block_ids):
        is_held, parameters = super().request_finished_all_groups(request, block_ids)
        return is_held, parameters and self.altered(request, parameters)


class RemembersAnExternalId(_AltersItsHandOff):
    blocks = None

    def altered(self, request, parameters):
        self.blocks = self.blocks or {}
        first = self.blocks.setdefault(request.request_id[:-9], parameters["remote_block_ids"])
        return parameters | {"remote_block_ids": first}


class AssertsANewExternalId(_AltersItsHandOff):
    seen = ()

    def altered(self, request, parameters):
        assert request.request_id[:-9] not in self.seen
        self.seen += (request.request_id[:-9],)
        return parameters


class LogsARefusalAndReadsInReverse(_AltersItsHandOff):
    def altered(self, request, parameters):
        try:
            raise NotImplementedError("this layout is not supported")
        except NotImplementedError:
            logging.getLogger(__name__).exception("going on regardless")
        return parameters | {"remote_block_ids": [t[::-1] for t in parameters["remote_block_ids"]]}


class HandsBackInReverse(_AltersItsHandOff):
    def altered(self, request, parameters):
        order = -1 if parameters["do_remote_decode"] else 1
        return parameters | {
            "remote_block_ids": [t[::order] for t in parameters["remote_block_ids"]]
        }


class TakesAllBlocksForItsOwnSize(NixlConnector):
    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        parameters = request.kv_transfer_params
        if num_external_tokens:
            count = -(-request.num_prompt_tokens // self._vllm_config.cache_config.block_size)
            parameters["remote_block_ids"] = [t[:count] for t in parameters["remote_block_ids"]]
        super().update_state_after_alloc(request, blocks, num_external_tokens)


class AssertsOneDecoder(NixlConnector):
    decoders = {}  # noqa: RUF012

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if prefiller := request.kv_transfer_params.get("remote_engine_id"):
            assert self.decoders.setdefault(prefiller, self) is self
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def shutdown(self):
        self.decoders.clear()
        super().shutdown()


class AssertsTheSamePrompt(_AltersItsHandOff):
    def altered(self, request, parameters):
        return parameters | {"prompt_tokens": request.num_prompt_tokens}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        length = request.num_prompt_tokens
        assert request.kv_transfer_params.get("prompt_tokens", length) == length
        return super().get_num_new_matched_tokens(request, num_computed_tokens)


class StoresBeforeTheDrafter(ReferenceConnector):
    def save_kv_layer(self, layer_name, *args, **kwargs):
        layers = list(self._kv_cache_config.kv_cache_groups[0].layer_names)
        if layer_name == layers[-1 - self.has_a_drafter]:
            self.worker.start_stores(self.plan)
            self.plan = dataclasses.replace(self.plan, stores=[])


class LoadsARangeFromTheStart(ReferenceConnector):
    def update_state_after_alloc_for_range(self, request, blocks, load_range):
        self.scheduler.grant(request, blocks.get_block_ids(), load_range.num_tokens)


class OffersAtMostTwoBlocks(ReferenceConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return min(tokens, 8), is_async


class IsNotVerified(NixlConnector):
    def get_external_cache_hit_sources(self, request, num_external_tokens):
        """vLLM verifies only what comes from a peer."""
        return {CacheHitSource.HOST: num_external_tokens}
