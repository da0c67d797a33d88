"""What lies beneath LMCache's in-process connector: its copy kernel, and the end of its process.

LMCache's own fallback for the kernel waits for the stream, which would hide races, and does not
know vLLM's present page layout.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim import twins
from kvconform.sim.device import SimSession
from kvconform.sim.memory import MEMORY
from kvconform.sim.simulation import DeviceError, active
from kvconform.sim.tensors import for_later, on_device, raw, spans
from kvconform.trace import Role, Span

source.look_through(__name__)

_BY_TOKEN, _BY_HEAD = ("NL_X_NB_BS_HS", "NL_X_NB_BS_NH_CS"), ("NL_X_NB_NH_BS_CS",)


def _multi_layer_kv_transfer(
    chunk: torch.Tensor,
    layer_pointers: torch.Tensor,
    slot_mapping: torch.Tensor,
    device: Any,
    slots_in_all: int,
    direction: Any,
    page_format: Any,
    block_size: int = 0,
    head_size: int = 0,
    skip_prefix_n_tokens: int = 0,
    block_stride_elems: int = 0,
) -> None:
    """`chunk` is [1 or 2, layer, token, row]. The order within its rows is LMCache's own affair."""
    simulation, is_store = active(), direction.name == "D2H"
    if page_format.name not in (*_BY_TOKEN, *_BY_HEAD):
        raise simulation.refuse(f"LMCache's copy kernel for pages of the form {page_format.name}")
    chunk, layer_pointers, slot_mapping = map(for_later, (chunk, layer_pointers, slot_mapping))
    simulation.kept += chunk, layer_pointers, slot_mapping
    planes, layers, tokens, row = chunk.shape
    element, start = chunk.element_size(), chunk.data_ptr()
    token_bytes = planes * row * element
    piece = head_size * element if page_format.name in _BY_HEAD else token_bytes
    block_bytes = block_stride_elems * element or block_size * token_bytes
    copies: list[tuple[Span, Span]] = []

    def footprint() -> tuple[list[Span], list[Span]]:
        with raw():
            bases, slots = layer_pointers.tolist(), slot_mapping.tolist()
            inputs = spans(layer_pointers) + spans(slot_mapping)
        for layer, token in itertools.product(range(layers), range(skip_prefix_n_tokens, tokens)):
            block, offset = divmod(slots[token], block_size)
            for head in range(token_bytes // piece if block >= 0 else 0):
                paged = bases[layer] + block * block_bytes + (head * block_size + offset) * piece
                packed = start + (layer * tokens + token) * token_bytes + head * piece
                if not simulation.device_memory.covers(paged, piece):
                    raise DeviceError("CUDA error: an illegal memory access was encountered")
                ends = (paged, paged + piece), (packed, packed + piece)
                copies.append(ends if is_store else ends[::-1])
        return inputs + [origin for origin, _ in copies], [target for _, target in copies]

    def run() -> None:
        for origin, target in copies:
            MEMORY[slice(*target)] = MEMORY[slice(*origin)]

    role: Role | None = None if on_device(chunk) else "store" if is_store else "load"
    simulation.point()
    label = f"a {role or 'device'} copy"
    simulation.launch(label, run, footprint, site=source.caller(), direction=role)


@contextlib.contextmanager
def with_a_twin_for_its_kernel(bench: Bench) -> Iterator[None]:
    if isinstance(bench.device, SimSession):
        twins.install("lmcache.cuda_ops.multi_layer_kv_transfer", lambda: _multi_layer_kv_transfer)
    yield


def shut_down(hook: Callable[[], None]) -> None:
    """vLLM's wrapper leaves LMCache running until the process ends, and the next engine would be
    given this one's instance, with pointers into a cache that is gone."""
    hook()
    inspect.unwrap(hook).__self__._lmcache_engine.shutdown()
