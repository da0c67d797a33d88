"""Works out each step's batch from the scheduler's output alone, as vLLM's model runners do: the
block tables, where each Mamba state lies, and which speculative tokens are accepted."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kvconform.model import Model, Work
from kvconform.model.cache_layer import CacheLayer
from kvconform_adapters.vllm import compat

MovePages = Callable[[str, list[tuple[int, int]]], None]
"""Takes a label, and the addresses from and to which Mamba states are to be copied."""


@dataclass
class _RequestState:
    block_tables: list[list[int]]
    num_prompt: int
    num_known: int
    """It samples only in a step that reaches this token."""
    num_computed: int
    state_column: int
    is_new: bool = True
    state_offset: int = 0


class BatchPlanner:
    def __init__(self, model: Model, layers: list[CacheLayer], move_states: MovePages) -> None:
        self._model, self._move_pages = model, move_states
        self._state_layers = [layer for layer in layers if layer.is_state]
        self._state_block = self._state_layers[0].block_size if self._state_layers else 1
        self._requests: dict[str, _RequestState] = {}

    def _admit(self, name: str, tables: Any, prompt: int, known: int, computed: int) -> None:
        column = (computed - 1) // self._state_block
        self._requests[name] = _RequestState([*map(list, tables)], prompt, known, computed, column)

    def update_requests(self, step: Any) -> None:
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            prompt = len(new.prompt_token_ids)
            known = len(new.prefill_token_ids or new.prompt_token_ids)
            self._admit(new.req_id, new.block_ids, prompt, known, new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        for index, name in enumerate(cached.req_ids):
            state, computed = self._requests[name], cached.num_computed_tokens[index]
            new_blocks = cached.new_block_ids[index]
            if name in compat.resumed_requests(cached):
                known = state.num_prompt + cached.num_output_tokens[index]
                self._admit(name, new_blocks, state.num_prompt, known, computed)
                continue
            # The scheduler counts the drafts of a step in flight as accepted.
            state.num_computed = min(state.num_computed, computed)
            for table, blocks in zip(state.block_tables, new_blocks or (), strict=False):
                table += blocks

    def _move_states(self, label: str, moves: Iterable[tuple[_RequestState, int, int]]) -> None:
        pairs = [
            (layer.pages[table[origin]], layer.pages[table[target]])
            for state, origin, target in moves
            for layer in self._state_layers
            for table in [state.block_tables[layer.group]]
            if origin != target
        ]
        if pairs:
            self._move_pages(label, pairs)

    def prepare_batch(self, step: Any) -> list[Work]:
        batch, moves = [], []
        for name, count in step.num_scheduled_tokens.items():
            state = self._requests[name]
            start, drafts = state.num_computed, len(step.scheduled_spec_decode_tokens.get(name, ()))
            rejected = self._model.rejected_drafts(name, start, drafts, state.is_new)
            column = (start + count - 1) // self._state_block
            if 0 <= state.state_column != column:
                moves.append((state, state.state_column + state.state_offset, column))
                state.state_offset = 0
            state.state_column, state.is_new = column, False
            tables, end = state.block_tables, start + count
            batch.append(Work(name, start, end, tables, drafts, rejected, state.state_offset))
        self._move_states("the state move", moves)
        return batch

    def is_prefilling(self, work: Work) -> bool:
        return work.start < self._requests[work.request].num_known

    def finish_batch(self, batch: list[Work]) -> list[Work]:
        """Returns the work that samples."""
        moves = []
        for work in batch:
            state = self._requests[work.request]
            state.num_computed, state.state_offset = work.valid_end, work.drafts - work.rejected
            boundary = work.valid_end - work.valid_end % self._state_block
            if work.drafts and (offset := boundary - (work.end - work.drafts)) >= 0:
                column = boundary // self._state_block - 1
                moves.append((state, state.state_column + offset, column))
                state.state_offset *= column != state.state_column
        self._move_states("the copy of a block's last state", moves)
        return [work for work in batch if work.end >= self._requests[work.request].num_known]
