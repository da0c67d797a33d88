"""The model that vLLM's runner loads. It learns what to compute from the runner's tensors alone,
so a wrong block table, length or token there shows as wrong KV."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from kvconform import trace
from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.sim.tensors import raw
from kvconform_adapters.vllm.real.layers import Attention, State
from kvconform_adapters.vllm.worker import Worker


@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _with_hooks(attend: Callable[[], None], layer_name: str) -> None:
    attend()


class _NamesTheRequests:
    """By vLLM's hook for a model's own inputs."""

    model: "FingerprintModel"

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
        self.model.inputs, self.model.accepted = (
            input_batch,
            vars(self).get("num_accepted_tokens_gpu"),
        )
        return super().prepare_inputs(input_batch, req_states)  # type: ignore[misc]


class _DefaultState(_NamesTheRequests, DefaultModelState): ...  # type: ignore[misc]


class _HybridState(_NamesTheRequests, MambaHybridModelState): ...  # type: ignore[misc]


class FingerprintModel(torch.nn.Module):
    def __init__(self, worker: Worker, config: Any) -> None:
        super().__init__()
        self._worker, specs = worker, Worker.get_kv_cache_spec(worker)
        self.layers = {
            name: (State if cache.group.state else Attention)(specs[name], worker.setup)
            for name, cache in worker.caches.items()
        }
        config.compilation_config.static_forward_context.update(self.layers)
        self._hidden = torch.zeros(
            worker.setup.token_budget, 1, device=worker.bench.device.torch_device
        )
        self.inputs: Any = None
        self.accepted: Any = None
        self.new_requests: Collection[str] = ()
        self.batch: list[Work] = []

    def get_model_state_cls(self) -> type:
        return _HybridState if self._worker.setup.has_state else _DefaultState

    def get_mamba_state_copy_func(self) -> Any:
        state = next(layer for layer in self.layers.values() if isinstance(layer, State))
        return (get_temporal_copy_spec,) * len(state.get_state_shape())

    def get_mamba_state_copy_funcs(self, kinds: Any) -> Any:
        return dict.fromkeys(kinds, self.get_mamba_state_copy_func())

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def forward(self, *args: Any, has_hooks: bool = True, **kwargs: Any) -> torch.Tensor:
        worker = self._worker
        with raw():
            self.batch = self._read_batch()
            hidden = self._hidden[: self.inputs.num_tokens]
        worker.bench.model.forward(
            self.batch,
            around_attention=_with_hooks if has_hooks else None,
            layers=worker.layers,
            is_last_rank=worker.rank == worker.setup.ranks - 1,
        )
        return hidden

    def _read_batch(self) -> list[Work]:
        inputs, model = self.inputs, self._worker.bench.model
        groups = sorted({layer.group: layer for layer in self._worker.layers}.items())
        metadata = [self.layers[layer.name].metadata for _, layer in groups]
        tables = [
            (own.block_table[:, :: layer.kernel_blocks] // layer.kernel_blocks).tolist()
            for (_, layer), own in zip(groups, metadata, strict=True)
        ]
        starts, ends = metadata[0].query_start_loc.tolist(), metadata[0].seq_lens.tolist()
        tokens, counts = inputs.input_ids.tolist(), inputs.num_draft_tokens_per_req
        accepted = None if self.accepted is None else self.accepted[inputs.idx_mapping].tolist()
        batch = []
        for row, name in enumerate(inputs.req_ids):
            given, end = tokens[starts[row] : starts[row + 1]], ends[row]
            start, drafts = end - len(given), 0 if counts is None else int(counts[row])
            rejected = model.rejected_drafts(name, start, drafts, name in self.new_requests)
            # Beyond these, a row still holds what its last request left there.
            blocks = [
                table[row][: self._blocks_in_use(layer, end)]
                for table, (_, layer) in zip(tables, groups, strict=True)
            ]
            offset = accepted[row] - 1 if accepted else 0
            batch.append(Work(name, start, end, blocks, drafts, rejected, offset))
            self._check_tokens(batch[-1], given)
        for (_, layer), own in zip(groups, metadata, strict=True):
            if not (layer.is_state or layer.is_circular) and layer.shards == 1:
                self._check_slots(batch, layer, own.slot_mapping.tolist())
        return batch

    def _blocks_in_use(self, layer: CacheLayer, tokens: int) -> int:
        drafts = self._worker.setup.draft_tokens if layer.is_state else 0
        return 1 if layer.is_circular else -(-tokens // layer.block_size) + drafts

    def _check_tokens(self, work: Work, given: list[int]) -> None:
        bench, known = self._worker.bench, work.end - work.drafts
        wanted = bench.model.texts[work.request].tokens[work.start : known]
        if given[: len(wanted)] != wanted and not bench.model.judges_by_tokens:
            text = f"the runner fed {work.request} wrong tokens between {work.start} and {known}"
            bench.trace.emit(trace.WrongKV(text, None))

    def _check_slots(self, batch: list[Work], layer: CacheLayer, slots: list[int]) -> None:
        """A real model writes by the slot mapping, and reads by the block table."""
        size = layer.block_size
        wanted = [
            work.block_tables[layer.group][position // size] * size + position % size
            for work in batch
            for position in range(work.start, work.end)
        ]
        if slots[: len(wanted)] != wanted:
            text = f"the runner's slot mapping for {layer.name} does not follow its block table"
            self._worker.bench.trace.emit(trace.WrongKV(text, None))
