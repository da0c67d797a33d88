"""Shows three findings with the scheduler of vLLM 0.36.0 and nothing else: no kvconform, no GPU,
no weights and no network.

    python scheduler_alone.py victim | nixl-window | deadlock

Exits 1 if the fault is there. The runner's part is played by `Engine.step`, which answers each
request with one token, and each load as done.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, WINDOW, MAX_MODEL_LEN = 16, 128, 8192


def model_config():
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    with tempfile.TemporaryDirectory() as folder:
        llama["max_position_embeddings"] = MAX_MODEL_LEN
        Path(folder, "config.json").write_text(json.dumps(llama))
        return config.ModelConfig(folder, skip_tokenizer_init=True)


class Engine:
    def __init__(self, blocks, *, window=None, connector=None, **scheduling):
        if current_platform.is_unspecified():  # CUDA and ROCm both say yes
            type(current_platform).support_hybrid_kv_cache = classmethod(lambda cls: True)
        scheduling |= {"max_model_len": MAX_MODEL_LEN, "max_num_batched_tokens": 2048}
        settings = config.VllmConfig(
            model_config=model_config(),
            device_config=config.DeviceConfig("cpu"),
            cache_config=config.CacheConfig(block_size=BLOCK, num_gpu_blocks_override=blocks),
            scheduler_config=config.SchedulerConfig(
                is_encoder_decoder=False, disable_hybrid_kv_cache_manager=False, **scheduling
            ),
            kv_transfer_config=connector and config.KVTransferConfig(**connector),
        )
        page = AttentionSpec(block_size=BLOCK, num_kv_heads=8, head_size=64, dtype=torch.bfloat16)
        layers = {"layers.0.attn": FullAttentionManager.layer_config(page)}
        if window:
            layers["layers.1.attn"] = SlidingWindowManager.layer_config(page, sliding_window=window)
        resolve_kv_cache_layout(settings, [["LBHNC"]], layers.values())
        groups = kv_cache_planning.get_global_kv_cache_groups(settings, [layers])
        cache = kv_cache_planning.plan_kv_cache(settings, [layers], [2**40], groups)[0]
        cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK
        settings.cache_config.num_gpu_blocks = cache.num_blocks
        kv_cache_utils.init_none_hash(sha256)
        make = settings.scheduler_config.get_scheduler_cls()
        self.scheduler = make(settings, cache, StructuredOutputManager(settings), BLOCK)
        self._loaded = set()

    def submit(self, name, tokens, max_tokens=1, priority=0, **transfer):
        sampling = SamplingParams(
            max_tokens=max_tokens, extra_args={"kv_transfer_params": transfer or None}
        )
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        prompt = [sum(name.encode())] * tokens
        request = Request(name, prompt, sampling, None, priority=priority, block_hasher=hasher)
        self.scheduler.add_request(request)

    def step(self):
        plan, requests = self.scheduler.schedule(), self.scheduler.requests
        waiting = RequestStatus.WAITING_FOR_REMOTE_KVS
        loads = {name for name in requests if requests[name].status == waiting} - self._loaded
        self._loaded |= loads
        batch = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(
            req_ids=batch,
            sampled_token_ids=[[] if requests[name].is_prefill_chunk else [1] for name in batch],
            kv_connector_output=KVConnectorOutput(finished_recving=loads) if loads else None,
        )
        self.scheduler.update_from_output(plan, output)
        return plan


def victim():
    """A request is preempted in the step that scheduled it, and then hits the chunk it lost."""
    engine = Engine(1 + 512, policy="priority", long_prefill_token_threshold=1024)
    engine.submit("low", 8000, priority=1)
    engine.submit("other", 10, max_tokens=100, priority=0)
    computed = 0
    for step in range(100):
        if step == 4:
            engine.submit("high", 2048, max_tokens=4)
        plan = engine.step()
        for admitted in plan.scheduled_new_reqs:
            if admitted.req_id == "low" and (hit := admitted.num_computed_tokens) > computed:
                return f"'low' resumed with a hit of {hit} tokens, but had computed {computed}"
        computed += plan.num_scheduled_tokens.get("low", 0)
    return None


def nixl_window():
    """The decode engine computes the last prompt token again, with a window that starts earlier."""
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    engine, lengths = Engine(4096, window=WINDOW, connector=nixl), []
    remote = {"remote_engine_id": "P", "remote_host": "127.0.0.1", "remote_port": 1}
    for length in range(512, 512 + 2 * BLOCK):
        name, blocks = chr(length), [list(range(1, 40)), list(range(40, 49))]
        engine.submit(
            name,
            length,
            do_remote_prefill=True,
            remote_request_id=name,
            remote_block_ids=blocks,
            **remote,
        )
        engine.step()
        admitted = engine.step().scheduled_new_reqs[0]
        if admitted.block_ids[1][(admitted.num_computed_tokens - WINDOW + 1) // BLOCK] == 0:
            lengths.append(length)
    return lengths and f"prompts of {lengths} tokens attend to the null block"


class HitsWhatItIsTold(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        missing = request.kv_transfer_params["stored"] - num_computed_tokens
        return max(missing, 0), missing > 0

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _nothing
    save_kv_layer = wait_for_save = _nothing


def deadlock():
    """A long history is loaded, and shorter loads take the window blocks that its prefill needs."""
    connector = {
        "kv_connector": HitsWhatItIsTold.__name__,
        "kv_connector_module_path": __name__,
        "kv_role": "kv_both",
    }
    engine = Engine(2000, window=WINDOW, connector=connector)
    engine.submit("long", 5120 + 2048, stored=5120)
    for number in range(100):
        engine.submit(chr(1000 + number), 1000, stored=992)
    for _ in range(1000):
        engine.step()
    running, waiting = engine.scheduler.get_request_counts()
    return waiting and f"after 1,000 steps, {running} requests run and {waiting} wait"


if __name__ == "__main__":
    sys.exit(
        {"victim": victim, "nixl-window": nixl_window, "deadlock": deadlock}[sys.argv[1]]() or 0
    )
