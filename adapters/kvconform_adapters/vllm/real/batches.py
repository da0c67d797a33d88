"""How the model learns what to compute in a step of vLLM's model runner."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kvconform import trace
from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import Mismatch, Run
from kvconform.sim.tensors import raw
from kvconform_adapters.vllm import compat
from kvconform_adapters.vllm.batch_planner import BatchPlanner
from kvconform_adapters.vllm.worker import Worker


class RunnerInputs(NamedTuple):
    """What the runner has prepared for one forward pass."""

    batch: Any
    """Its `InputBatch`."""
    groups: list[tuple[CacheLayer, Any]]
    """One layer of each KV cache group, with the group's attention metadata."""
    accepted: torch.Tensor | None
    """For each of the runner's request slots, how many tokens its last step accepted. That says
    where the request's Mamba state lies."""

    def keeps_each_state(self, row: int, drafts: int) -> bool:
        in_rows = max((metadata.drafts_in_rows for _, metadata in self.groups), key=len)
        return not (drafts and in_rows) or in_rows[row] >= 0

    @property
    def written_by_slot(self) -> list[tuple[CacheLayer, Any]]:
        return [
            (layer, metadata)
            for layer, metadata in self.groups
            if not (layer.is_state or layer.is_circular) and layer.shards == 1
        ]


def _slots_of(batch: Sequence[Work], layer: CacheLayer) -> list[int]:
    """A real model writes by the slot mapping, and reads by the block table."""
    size = layer.block_size
    return [
        work.block_tables[layer.group][position // size] * size + position % size
        for work in batch
        for position in range(work.start, work.end)
    ]


def _wrong_slots(layer: CacheLayer) -> trace.WrongKV:
    text = f"the runner's slot mapping for {layer.name} does not follow its block table"
    return trace.WrongKV(text, None)


def _wrong_tokens(work: Work) -> trace.WrongKV:
    span = f"between {work.start} and {work.end - work.drafts}"
    return trace.WrongKV(f"the runner fed {work.request} wrong tokens {span}", None)


class Batches:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._bench = worker, worker.bench

    def begin_step(self, scheduler_output: Any) -> None:
        raise NotImplementedError

    def batch_for(self, inputs: RunnerInputs) -> list[Work]:
        raise NotImplementedError

    def _blocks_in_use(self, layer: CacheLayer, tokens: int) -> int:
        """Beyond these, a row of the block table still holds what its last request left there."""
        drafts = self._worker.setup.draft_tokens if layer.is_state else 0
        return 1 if layer.is_circular else -(-tokens // layer.block_size) + drafts

    def _tokens_to_feed(self, work: Work) -> list[int]:
        """Empty where they cannot be judged. The later stages of a pipeline read no tokens."""
        model = self._bench.model
        if model.judges_by_tokens or self._worker.rank >= self._worker.setup.ranks:
            return []
        return model.texts[work.request].tokens[work.start : work.end - work.drafts]


class ReadFromTensors(Batches):
    """On the simulator, the runner's buffers can be read at once. The model goes by them alone, so
    a wrong block table, length or token there shows as wrong KV."""

    _new_requests: Collection[str] = ()

    def begin_step(self, scheduler_output: Any) -> None:
        resumed = compat.resumed_requests(scheduler_output.scheduled_cached_reqs)
        new = (request.req_id for request in scheduler_output.scheduled_new_reqs)
        self._new_requests = {*new, *resumed}

    def batch_for(self, inputs: RunnerInputs) -> list[Work]:
        with raw():
            batch = list(self._read(inputs))
            for layer, metadata in inputs.written_by_slot:
                slots = _slots_of(batch, layer)
                if metadata.slot_mapping.tolist()[: len(slots)] != slots:
                    self._bench.trace.emit(_wrong_slots(layer))
        return batch

    def _read(self, inputs: RunnerInputs) -> Iterator[Work]:
        model, first = self._bench.model, inputs.groups[0][1]
        tables = [
            (own.block_table.numpy()[:, :: layer.kernel_blocks] // layer.kernel_blocks).tolist()
            for layer, own in inputs.groups
        ]
        starts, ends = first.query_start_loc.tolist(), first.seq_lens.tolist()
        tokens, counts = inputs.batch.input_ids.tolist(), inputs.batch.num_draft_tokens_per_req
        slots = inputs.batch.idx_mapping
        accepted = None if inputs.accepted is None else inputs.accepted[slots].tolist()
        for row, name in enumerate(inputs.batch.req_ids):
            given, end = tokens[starts[row] : starts[row + 1]], ends[row]
            start, drafts = end - len(given), 0 if counts is None else int(counts[row])
            rejected = model.rejected_drafts(name, start, drafts, name in self._new_requests)
            blocks = [
                table[row][: self._blocks_in_use(layer, end)]
                for table, (layer, _) in zip(tables, inputs.groups, strict=True)
            ]
            offset = accepted[row] - 1 if accepted else 0
            keeps_each = inputs.keeps_each_state(row, drafts)
            work = Work(name, start, end, blocks, drafts, rejected, offset, keeps_each)
            wanted = self._tokens_to_feed(work)
            if given[: len(wanted)] != wanted:
                self._bench.trace.emit(_wrong_tokens(work))
            yield work


class PlannedOnTheHost(Batches):
    """On a real device, reading a tensor would wait for the compute stream, and so hide races. The
    batch is planned from the scheduler's output, and the runner's tensors are compared with the
    plan once the stream gets to them."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        # vLLM's own kernels move the states.
        self._planner = BatchPlanner(self._bench.model, worker.layers, lambda label, pairs: None)

    def begin_step(self, scheduler_output: Any) -> None:
        self._step = scheduler_output
        self._planner.update_requests(scheduler_output)

    def batch_for(self, inputs: RunnerInputs) -> list[Work]:
        planned = {work.request: work for work in self._planner.prepare_batch(self._step)}
        batch = [
            work._replace(keeps_each_state=inputs.keeps_each_state(row, work.drafts))
            for row, work in enumerate(planned[name] for name in inputs.batch.req_ids)
        ]
        self._planner.finish_batch(batch)
        runs, meanings = zip(*self._expectations(inputs, batch), strict=True)

        def report(mismatch: Mismatch) -> None:
            self._bench.trace.emit(meanings[mismatch.run])

        self._bench.device.compare("the check of the runner's inputs", runs, report)
        return batch

    def _beginning_with(self, tensor: torch.Tensor, values: Sequence[int]) -> Run:
        self._bench.device.expose(tensor)
        size = tensor.element_size()
        return tensor.data_ptr(), b"".join(v.to_bytes(size, "little", signed=True) for v in values)

    def _blocks_read(self, layer: CacheLayer, work: Work, table: torch.Tensor) -> Run:
        """The runner need not gather the blocks that lie before a window."""
        first = 0 if layer.is_circular else layer.first_token_read(work.start) // layer.block_size
        blocks = work.block_tables[layer.group][first : self._blocks_in_use(layer, work.end)]
        split = layer.kernel_blocks
        rows = [block * split + part for block in blocks for part in range(split)]
        return self._beginning_with(table[first * split :], rows)

    def _expectations(
        self, inputs: RunnerInputs, batch: list[Work]
    ) -> Iterator[tuple[Run, trace.Event]]:
        """What each tensor is to hold, and what it means if it does not. Only the first mismatch
        is reported, so the tensors that the others follow from come first."""

        def unplanned(name: str) -> trace.Inconclusive:
            return trace.Inconclusive(
                f"the model runner's {name} is not what kvconform worked out from the scheduler's "
                "output; replay the case on the simulator, which follows the runner's tensors"
            )

        first, starts = inputs.groups[0][1], [0]
        for work in batch:
            starts.append(starts[-1] + work.end - work.start)
        yield self._beginning_with(first.query_start_loc, starts), unplanned("query_start_loc")
        yield self._beginning_with(first.seq_lens, [w.end for w in batch]), unplanned("seq_lens")
        for row, work in enumerate(batch):
            for layer, metadata in inputs.groups:
                table = self._blocks_read(layer, work, metadata.block_table[row])
                yield table, unplanned("block table")
            if inputs.accepted is not None:
                own = inputs.accepted[int(inputs.batch.idx_mapping_np[row]) :]
                count = self._beginning_with(own, [work.state_offset + 1])
                yield count, unplanned("count of accepted tokens")
        for start, work in zip(starts, batch, strict=False):
            if tokens := self._tokens_to_feed(work):
                fed = inputs.batch.input_ids[start:]
                yield self._beginning_with(fed, tokens), _wrong_tokens(work)
        for layer, metadata in inputs.written_by_slot:
            slots = _slots_of(batch, layer)
            yield self._beginning_with(metadata.slot_mapping, slots), _wrong_slots(layer)
