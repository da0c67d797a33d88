"""Connectors that are wrong only under what vLLM's runner really does, and Triton's users."""

import threading

import torch
import triton
import triton.language as tl
from toy_connectors import STORE, DictConnector


class LoadsByLayer(DictConnector):
    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_layer_load(self, layer_name):
        for key, block in self._get_connector_metadata().loads:
            cache = self.caches[layer_name]
            cache[block] = STORE[key][layer_name].to(cache.device)


class ForgetsPiecewiseGraphs(LoadsByLayer):
    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return False


class TakesNoKeywords(DictConnector):
    def start_load_kv(self, forward_context):
        super().start_load_kv(forward_context)


class LooksUpWithAnOldSignature(DictConnector):
    def get_num_new_matched_tokens(self, request):
        return 0, False


class TakesAPageForContiguous(DictConnector):
    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        kv_layer[0].view(-1)
        super().save_kv_layer(layer_name, kv_layer, attn_metadata)


class CountsOnSavingFirst(DictConnector):
    def bind_connector_metadata(self, connector_metadata):
        super().bind_connector_metadata(connector_metadata)
        self.saved = None

    def wait_for_save(self):
        self.saved = []

    def get_finished(self, finished_req_ids):
        return set(self.saved), None


class WritesAHooksTensorInAThread(DictConnector):
    def wait_for_save(self):
        staging = torch.empty(4)
        thread = threading.Thread(target=staging.fill_, args=[1])
        thread.start()
        thread.join()


@triton.jit
def _copy_page(cache, page, start, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(page + offsets, tl.load(cache + start + offsets))


@triton.jit
def _copy_page_and_count(cache, page, start, SIZE: tl.constexpr):
    tl.atomic_max(page, 1)


class SavesByTriton(DictConnector):
    kernel, waits = _copy_page, True

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        stream = torch.cuda.Stream()
        if self.waits:
            stream.wait_stream(torch.cuda.current_stream())
        for key, block in self._get_connector_metadata().saves:
            with torch.cuda.stream(stream):
                page = torch.empty_like(kv_layer[block])
                self.kernel[(1,)](kv_layer, page, block * kv_layer.stride(0), SIZE=page.numel())
                STORE.setdefault(key, {})[layer_name] = page.cpu()


class SavesByTritonWithoutAWait(SavesByTriton):
    waits = False


class SavesByAnAtomic(SavesByTriton):
    kernel = _copy_page_and_count


class AsksTheLayerForMore(DictConnector):
    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        layer = self._vllm_config.compilation_config.static_forward_context[layer_name]
        if not layer.kv_sharing_target:
            super().save_kv_layer(layer_name, kv_layer, attn_metadata)


class ReportsASendEarly(DictConnector):
    def get_finished(self, finished_req_ids):
        return set(self._get_connector_metadata().started), None

    def build_connector_meta(self, scheduler_output):
        moves = super().build_connector_meta(scheduler_output)
        moves.started = [new.req_id for new in scheduler_output.scheduled_new_reqs]
        return moves


class KeepsAnEarlySendFromTheScheduler(ReportsASendEarly):
    def update_connector_output(self, connector_output):
        connector_output.finished_sending = None


class LoadsOnlyWhatItStored(DictConnector):
    """It hits what another engine has stored, too."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.mine = set()

    def start_load_kv(self, forward_context, **kwargs):
        moves = self._get_connector_metadata()
        moves.loads = [(key, block) for key, block in moves.loads if key in self.mine]
        super().start_load_kv(forward_context)

    def wait_for_save(self):
        self.mine.update(key for key, _ in self._get_connector_metadata().saves)
