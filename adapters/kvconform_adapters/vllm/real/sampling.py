"""In front of the sampler and in place of the drafter, whose kernels would take a hundred times
as long as a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from kvconform.model import Model
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.real.model import FingerprintModel


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@seams.stand_in
class Sampler:
    """Chooses the tokens. Whatever else the runner asks, vLLM's own sampler answers."""

    add_request = apply_staged_writes = _nothing  # no choice here depends on a request's options

    def __init__(
        self,
        model: Model,
        loaded: FingerprintModel,
        runner: Any,
        upload: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._model, self._loaded, self._upload = model, loaded, upload
        self._theirs, self._requests = runner.sampler, runner.req_states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch, inputs = self._loaded.batch, self._loaded.inputs
        rows = [self._model.next_tokens(work) for work in batch]
        width = 1 + max(work.drafts for work in batch)
        padded = np.array([[*row, *[-1] * (width - len(row))] for row in rows], np.int64)
        tokens, counts = (
            self._upload(torch.from_numpy(values))
            for values in (padded, np.array([len(row) for row in rows], np.int32))
        )
        lengths = inputs.seq_lens, inputs.cu_num_logits, inputs.idx_mapping
        prefills = self._requests.prefill_len.gpu
        return SamplerOutput(
            tokens, None, None, *get_num_sampled_and_rejected(counts, *lengths, prefills)
        )


@seams.stand_in
class Drafter:
    supports_mm_inputs, draft_logits = False, None
    init_cudagraph_manager = add_request = on_requests_finished = _nothing

    def __init__(self, run: Callable[[], None], config: Any, *args: Any, **kwargs: Any) -> None:
        self._run = run
        self._count, self.model = config.num_speculative_tokens, torch.nn.Module()

    def propose(self, batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Which of them are right is decided when they are verified."""
        self._run()
        drafts: torch.Tensor = batch.idx_mapping.new_ones(
            (batch.num_reqs, self._count), dtype=torch.int64
        )
        return drafts
