"""The model that vLLM's runner loads. It learns what to compute from the runner's tensors alone,
so a wrong block table, length or token there shows as wrong KV."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from kvconform import trace
from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.sim.tensors import raw
from kvconform_adapters.vllm import compat, seams
from kvconform_adapters.vllm.real.layers import Attention
from kvconform_adapters.vllm.worker import Worker


@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _with_hooks(attend: Callable[[], None], layer_name: str) -> None:
    attend()


def _layer_class(is_state: bool) -> type[Attention]:
    if not is_state:
        return Attention
    from kvconform_adapters.vllm.real.state_layer import State

    return State


def _for_the_next_stage(hidden: torch.Tensor) -> Any:
    from vllm.sequence import IntermediateTensors

    return IntermediateTensors({"hidden_states": hidden})


@seams.stand_in
class FingerprintModel(torch.nn.Module):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker, specs = worker, worker.layer_specs()
        self.layers: dict[str, Any] = {
            name: _layer_class(cache.group.state)(specs[name], worker.setup)
            for name, cache in worker.caches.items()
        }
        worker.config.compilation_config.static_forward_context.update(self.layers)
        self._hidden = self._activations(worker.setup.tokens_in_a_step)
        self._runner: Any = None
        self._new_requests: Collection[str] = ()
        self.inputs: Any = None
        self.batch: list[Work] = []
        self.has_run = False
        """Whether the forward pass for `inputs` has been launched."""

    # It has no parameters, and torch's method looks for them each time.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def _activations(self, tokens: int) -> torch.Tensor:
        return torch.zeros(tokens, 1, device=self._worker.bench.device.torch_device)

    def follow(self, runner: Any) -> None:
        """Learn each step's requests from the runner, which tells a real model only tensors."""

        def prepare(hook: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
            resumed = compat.resumed_requests(step.scheduled_cached_reqs)
            self._new_requests = {*(new.req_id for new in step.scheduled_new_reqs), *resumed}
            self.inputs, self.has_run = hook(step, *args, **kwargs), False
            return self.inputs

        self._runner = runner
        seams.tap(runner, "prepare_inputs", prepare)

    def get_mamba_state_copy_func(self) -> Any:
        states = (name for name, cache in self._worker.caches.items() if cache.group.state)
        return self.layers[next(states)].copy_functions()

    def get_mamba_state_copy_funcs(self, kinds: Any) -> Any:
        return dict.fromkeys(kinds, self.get_mamba_state_copy_func())

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def make_empty_intermediate_tensors(self, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        return _for_the_next_stage(self._activations(batch_size))

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def forward(self, *args: Any, has_hooks: bool = True, **kwargs: Any) -> Any:
        worker, self.has_run = self._worker, True
        with raw():
            self.batch = self._read_batch()
            hidden = self._hidden[: self.inputs.num_tokens]
        worker.bench.model.forward(
            self.batch,
            around_attention=_with_hooks if has_hooks else None,
            layers=worker.layers,
            is_last_rank=worker.rank == worker.setup.workers - 1,
        )
        return _for_the_next_stage(hidden) if worker.rank < worker.setup.sampling_rank else hidden

    def _accepted_tokens(self) -> list[int] | None:
        """For each request, how many its last step accepted, which says where its state lies."""
        if not (self._worker.setup.has_state and self._worker.setup.draft_tokens):
            return None
        accepted = self._runner.model_state.num_accepted_tokens_gpu
        return list(accepted[self.inputs.idx_mapping].tolist())

    def _read_batch(self) -> list[Work]:
        inputs, model = self.inputs, self._worker.bench.model
        groups = sorted({layer.group: layer for layer in self._worker.layers}.items())
        metadata = [self.layers[layer.name].metadata for _, layer in groups]
        tables = [
            (own.block_table.numpy()[:, :: layer.kernel_blocks] // layer.kernel_blocks).tolist()
            for (_, layer), own in zip(groups, metadata, strict=True)
        ]
        starts, ends = metadata[0].query_start_loc.tolist(), metadata[0].seq_lens.tolist()
        tokens, counts = inputs.input_ids.tolist(), inputs.num_draft_tokens_per_req
        accepted = self._accepted_tokens()
        drafts_in_rows = max((own.drafts_in_rows for own in metadata), key=len)
        batch = []
        for row, name in enumerate(inputs.req_ids):
            given, end = tokens[starts[row] : starts[row + 1]], ends[row]
            start, drafts = end - len(given), 0 if counts is None else int(counts[row])
            rejected = model.rejected_drafts(name, start, drafts, name in self._new_requests)
            # Beyond these, a row still holds what its last request left there.
            blocks = [
                table[row][: self._blocks_in_use(layer, end)]
                for table, (_, layer) in zip(tables, groups, strict=True)
            ]
            offset = accepted[row] - 1 if accepted else 0
            keeps_each = not (drafts and drafts_in_rows) or drafts_in_rows[row] >= 0
            batch.append(Work(name, start, end, blocks, drafts, rejected, offset, keeps_each))
            if self._worker.rank < self._worker.setup.ranks:  # later stages read no tokens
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
