"""torch's copies and operators."""

import functools
from collections.abc import Callable

import torch

from kvconform_adapters.devices.memory import seen_from_the_device
from kvconform_hardware.probes.workbench import Workbench, first_byte, overwrite, raw_copy


def loaded_after_overwriting(bench: Workbench, source: torch.Tensor) -> int:
    """2 if a load reads its source when it runs, and 1 if it has read it when the call returns."""
    target = bench.device_bytes(len(source))
    overwrite(source, 1)
    bench.held_compute()
    raw_copy(target, source, True)
    overwrite(source, 2)
    bench.finish()
    return int(target[0].item())


def _pinned(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.uint8, pin_memory=True)


def a_pinned_source_is_read_when_the_copy_runs(bench: Workbench) -> bool:
    return loaded_after_overwriting(bench, _pinned(4)) == 2


def a_pageable_source_is_read_before_the_call_returns(bench: Workbench) -> bool:
    return loaded_after_overwriting(bench, torch.zeros(4, dtype=torch.uint8)) == 1


def a_strided_pinned_source_is_read_before_the_call_returns(bench: Workbench) -> bool:
    return loaded_after_overwriting(bench, _pinned(8)[::2]) == 1


def a_blocking_copy_waits_for_its_own_stream_only(bench: Workbench) -> bool:
    bench.session.hold("store")
    stored = bench.store()
    copy = functools.partial(raw_copy, torch.empty(1, dtype=torch.uint8), bench.on_device)
    copy()
    return not stored.query() and bench.waits_for_compute(copy)


def reading_a_value_waits_for_the_stream(bench: Workbench) -> bool:
    values = []
    return bench.waits_for_compute(lambda: values.append(bench.on_device.item())) and values == [1]


def a_copy_to_pageable_memory_lands_in_stream_order(bench: Workbench) -> bool:
    """The simulator credits the call with no wait, as CUDA promises none."""
    target = torch.zeros(1, dtype=torch.uint8)
    waits = bench.waits_for_compute(lambda: raw_copy(target, bench.on_device, True))
    bench.seen = "the call waits for the stream" if waits else "the call does not wait"
    bench.finish()
    return first_byte(target) == 1


def a_non_blocking_move_to_the_host_gives_pinned_memory(bench: Workbench) -> bool:
    bench.require_nvidia()
    moved = bench.on_device.to("cpu", non_blocking=True)
    bench.finish()
    return moved.is_pinned()


def an_operator_reads_its_input_when_it_runs(bench: Workbench) -> bool:
    doubled = bench.device_bytes()
    waits = bench.waits_for_compute(lambda: torch.add(*[bench.on_device] * 2, out=doubled))
    bench.finish()
    return not waits and doubled.item() == 2


def an_index_on_the_host_is_read_before_the_call_returns(bench: Workbench) -> bool:
    values = torch.tensor([5, 6], device=bench.device)
    index, picked = torch.ones(1, dtype=torch.int64, pin_memory=True), []
    waits = bench.waits_for_compute(lambda: picked.append(values[index]))
    overwrite(index, 0)
    bench.finish()
    return waits and picked[0].item() == 6


def no_other_operand_may_be_on_the_host(bench: Workbench) -> bool:
    bench.require_nvidia()
    values, on_host = bench.device_bytes(2), torch.ones(2, dtype=torch.uint8)
    index = torch.tensor([0, 1])

    def is_refused(call: Callable[[], object]) -> bool:
        try:
            call()
        except RuntimeError:
            return True
        return False

    calls: list[Callable[[], object]] = [
        lambda: values + on_host,
        lambda: values.index_select(0, index),
        lambda: values.gather(0, index),
        lambda: values.index_put_((index,), on_host),
        lambda: values.index_copy_(0, index, values.clone()),
        lambda: values.index_fill_(0, index, 1),
        lambda: values.scatter_(0, index, 1),
        lambda: on_host[index.to(bench.device)],
    ]
    refused = [is_refused(call) for call in calls]
    bench.seen = "" if all(refused) else f"refused: {refused}"
    return all(refused)


def a_kernel_reads_a_device_view_of_pinned_memory_when_it_runs(bench: Workbench) -> bool:
    bench.require_nvidia()
    view, doubled = seen_from_the_device(bench.on_host, bench.device), bench.device_bytes()
    overwrite(bench.on_host, 1)
    bench.held_compute()
    torch.add(view, view, out=doubled)
    overwrite(bench.on_host, 2)
    bench.finish()
    return doubled.item() == 4
