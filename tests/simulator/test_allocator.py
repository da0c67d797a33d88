"""When memory is handed out again, and when that is a race."""

import ctypes

import pytest
import torch


def use_on_another_stream(tensor):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.zeros(4, device="cuda").copy_(tensor)
    return side


CURES = {
    "record_stream": lambda tensor, side: tensor.record_stream(side),
    "a wait before the next use": lambda _, side: torch.cuda.current_stream().wait_stream(side),
    "keeping a view": lambda tensor, side: tensor[1:],
    "keeping its storage": lambda tensor, side: tensor.untyped_storage(),
}
NO_CURES = {
    "nothing": lambda tensor, side: None,
    "the wrong stream": lambda tensor, side: tensor.record_stream(torch.cuda.current_stream()),
}


@pytest.mark.parametrize("name", CURES | NO_CURES)
def test_a_tensor_that_is_dropped_under_another_stream(simulate, name):
    with simulate() as sim:
        ones = torch.ones(4, device="cuda")
        staged = ones * 2
        kept = (CURES | NO_CURES)[name](staged, use_on_another_stream(staged))
        del staged
        ones * 3
        del kept
    assert [bool(race.reuse) for race in sim.races] == [True] * (name in NO_CURES)


def test_reuse_on_one_stream_keeps_each_result(simulate):
    with simulate() as sim:
        sim.hold("compute")
        total, addresses = torch.zeros(4, device="cuda"), set()
        for number in range(5):
            addresses.add((term := total * 0 + number).data_ptr())
            total += term
        assert (total.tolist(), len(addresses) < 5) == ([10.0] * 4, True)
    assert not sim.races


@pytest.mark.parametrize("by_torch", [True, False])
def test_pinned_memory_is_kept_only_for_torchs_own_copies(simulate, by_torch):
    with simulate() as sim:
        target, pinned = torch.zeros(4, device="cuda"), torch.ones(4).pin_memory()
        if by_torch:
            target.copy_(pinned, non_blocking=True)
        else:
            stream = torch.cuda.current_stream().cuda_stream
            ctypes.CDLL("libcuda.so").cuMemcpyAsync(
                target.data_ptr(), pinned.data_ptr(), 16, stream
            )
        del pinned
        torch.zeros(4).pin_memory()
    assert bool(sim.races) != by_torch


@pytest.mark.parametrize(("flags", "racy"), [(0, False), (1, True)])
def test_only_a_blocking_stream_is_ordered_with_the_default_one(simulate, flags, racy):
    with simulate() as sim:
        runtime, stream = ctypes.CDLL("libcudart.so"), ctypes.c_void_p()
        runtime.cudaStreamCreateWithFlags(ctypes.byref(stream), flags)
        memory, host = torch.zeros(4, device="cuda"), ctypes.create_string_buffer(16)
        runtime.cudaMemsetAsync(memory.data_ptr(), 1, 16, stream)
        runtime.cudaMemcpy(host, memory.data_ptr(), 16, 2)
    assert bool(sim.races) == racy
