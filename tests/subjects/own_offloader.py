"""Connectors with a host tier, from outside vLLM."""

from toy_connectors import DictConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector


class Own(OffloadingConnector):
    pass


class TierOfItsOwn(DictConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        assert vllm_config.kv_transfer_config.kv_connector_extra_config["host_blocks"] > 0
