"""A connector whose fault does not depend on how the cache is laid out."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector


class LosesALayer(OffloadingConnector):
    """Clears the last layer's cache whenever a load has ended."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._last = list(kv_caches.values())[-1]

    def get_finished(self, *args, **kwargs):
        sent, received = super().get_finished(*args, **kwargs)
        if received:
            torch.accelerator.synchronize()
            self._last.zero_()
        return sent, received
