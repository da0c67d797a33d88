"""The fields that vLLM's attention back ends have in common, for connectors that read them."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import DeviceSession


class AttentionMetadata:
    """There is no back end, so a connector that reads any other field cannot be judged."""

    def __init__(self, batch: Sequence[Work], layer: CacheLayer, device: DeviceSession) -> None:
        self._batch, self._layer, self._device = batch, layer, device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._device.refuse(f"attention metadata ({name})")

    def _on_device(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype).to(self._device.torch_device, non_blocking=True)

    @property
    def _counts(self) -> list[int]:
        return [work.end - work.start for work in self._batch]

    @property
    def num_actual_tokens(self) -> int:
        return sum(self._counts)

    @property
    def max_query_len(self) -> int:
        return max(self._counts)

    @property
    def max_seq_len(self) -> int:
        return max(work.end for work in self._batch)

    @cached_property
    def query_start_loc(self) -> torch.Tensor:
        return self._on_device(list(itertools.accumulate(self._counts, initial=0)))

    @cached_property
    def seq_lens(self) -> torch.Tensor:
        return self._on_device([work.end for work in self._batch])

    @cached_property
    def block_table(self) -> torch.Tensor:
        group, rows = self._layer.group, self._layer.kernel_blocks
        tables = [
            [block * rows + row for block in work.block_tables[group] for row in range(rows)]
            for work in self._batch
        ]
        width = max(map(len, tables))
        return self._on_device([table + [0] * (width - len(table)) for table in tables])

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        group, size = self._layer.group, self._layer.block_size
        slots = [
            work.block_tables[group][position // size] * size + position % size
            for work in self._batch
            for position in range(work.start, work.end)
        ]
        return self._on_device(slots, torch.int64)
