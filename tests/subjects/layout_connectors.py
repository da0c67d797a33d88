"""Connectors for the tests of layouts and ranks."""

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


class OneForEachProcess(OffloadingConnector):
    """Correct on a server, where each rank has a process and so a class of its own."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        OneForEachProcess.only = self

    def get_finished(self, *args, **kwargs):
        assert OneForEachProcess.only is self
        return super().get_finished(*args, **kwargs)
