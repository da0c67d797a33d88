"""In place of the sampler and the drafter, whose kernels would take a hundred times a step."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from kvconform.model import Model
from kvconform.sim.tensors import place, raw
from kvconform_adapters.vllm.real.model import FingerprintModel

_UNUSED = SimpleNamespace(gpu=None)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Sampler:
    penalties_state = SimpleNamespace(output_bin_counts=None)
    sampling_states = SimpleNamespace(temperature=_UNUSED, seeds=_UNUSED)
    add_request = apply_staged_writes = _nothing

    def __init__(self, model: Model, loaded: FingerprintModel, req_states: Any) -> None:
        self._model, self._loaded, self.req_states = model, loaded, req_states

    def __call__(self, logits: Any, batch: Any, *draft_logits: Any) -> Any:
        rows = [self._model.next_tokens(work) for work in self._loaded.batch]
        width = 1 + max(work.drafts for work in self._loaded.batch)
        with raw():
            tokens = torch.tensor([[*row, *[-1] * (width - len(row))] for row in rows])
            counts = torch.tensor([len(row) for row in rows], dtype=torch.int32)
        for tensor in (tokens, counts):
            place(tensor, "device")
        lengths = batch.seq_lens, batch.cu_num_logits, batch.idx_mapping
        prefills = self.req_states.prefill_len.gpu
        return SamplerOutput(
            tokens, None, None, *get_num_sampled_and_rejected(counts, *lengths, prefills)
        )


class Drafter:
    supports_mm_inputs, draft_logits = False, None
    init_cudagraph_manager = add_request = on_requests_finished = _nothing

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        self._count, self.model = config.num_speculative_tokens, torch.nn.Module()

    def propose(self, batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Which of them are right is decided when they are verified."""
        drafts: torch.Tensor = batch.idx_mapping.new_ones(
            (batch.num_reqs, self._count), dtype=torch.int64
        )
        return drafts
