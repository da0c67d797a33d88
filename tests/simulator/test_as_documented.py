"""Corners in which the simulator must do what CUDA, torch, Triton and CPython document."""

import array
import ctypes
import mmap
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch

from kvconform.core import source
from kvconform.core.errors import Unmodelled
from kvconform.sim import switches
from kvconform.sim.simulation import DeviceError
from kvconform.sim.triton import package

HOST_TO_HOST, HOST_TO_DEVICE = 0, 1


def runtime():
    return ctypes.CDLL("libcudart.so")


@pytest.mark.parametrize("is_pinned", [False, True])
def test_memcpy_waits_for_the_arrival_only_from_pinned_memory(simulate, is_pinned):
    with simulate() as sim:
        target, origin = torch.zeros(4, device="cuda"), torch.ones(4, pin_memory=is_pinned)
        torch.cuda.synchronize()
        runtime().cudaMemcpy(target.data_ptr(), origin.data_ptr(), 16, HOST_TO_DEVICE)
        target * 2
    assert bool(sim.races) != is_pinned


@pytest.mark.parametrize("handle", [0, 1])
def test_the_legacy_stream_is_the_default_one_and_not_the_compute_stream(simulate, handle):
    with simulate() as sim:
        origin, target = torch.zeros(4, device="cuda") + 1, torch.zeros(4).pin_memory()
        runtime().cudaMemcpyAsync(target.data_ptr(), origin.data_ptr(), 16, 2, handle)
    assert sim.races


def test_the_per_thread_stream_is_refused_and_raw_streams_come_from_no_pool(simulate):
    with simulate():
        handles = [ctypes.c_void_p() for _ in range(40)]
        for handle in handles:
            runtime().cudaStreamCreateWithFlags(ctypes.byref(handle), 1)
        of_torch = {torch.cuda.Stream().cuda_stream for _ in handles}
        assert len({handle.value for handle in handles} - of_torch) == len(handles)
        with pytest.raises(Unmodelled, match="cudaStreamPerThread"):
            runtime().cudaStreamSynchronize(2)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_copy_from_host_to_host_is_done_at_once(simulate, is_pinned):
    with simulate():
        target, origin = (torch.full((4,), n, pin_memory=is_pinned) for n in (0, 7))
        assert runtime().cudaMemcpy(target.data_ptr(), origin.data_ptr(), 32, HOST_TO_HOST) == 0
        assert target.tolist() == [7] * 4


def test_torchs_cudart_has_no_copies(simulate):
    with simulate():
        cudart = torch.cuda.cudart()
        assert hasattr(cudart, "cudaHostRegister") and not hasattr(cudart, "cudaMemcpy")


def test_triton_takes_only_ranges_of_a_power_of_two(device):
    assert len(package.triton.language.arange(4, 8)) == 4
    with pytest.raises(DeviceError, match="power of 2"):
        package.triton.language.arange(0, 3)


@pytest.mark.parametrize(("size", "is_reused"), [(3, True), (4, True), (5, False)])
def test_a_free_block_goes_to_any_allocation_that_fits(simulate, size, is_reused):
    with simulate():
        for options in ({"device": "cuda"}, {"pin_memory": True}):
            address = torch.empty(4, **options).data_ptr()
            tensor = torch.empty(size, **options)
            assert (tensor.data_ptr() == address) == is_reused
            assert tensor.untyped_storage().nbytes() == 4 * size
            assert torch.empty(size, **options).data_ptr() != tensor.data_ptr()


def test_a_dropped_tensor_gives_back_the_buffer_that_it_borrowed(simulate):
    with simulate():
        tokens, mapping = array.array("i", [1, 2]), mmap.mmap(-1, 8)
        torch.tensor(np.asarray(tokens), dtype=torch.int64)
        tokens.append(3)
        on_device = torch.frombuffer(mapping, dtype=torch.int32).to("cuda")
        torch.frombuffer(mapping, dtype=torch.int32).copy_(on_device + 1)
        assert mapping[0] == 1
        mapping.close()


def test_a_forked_helper_does_not_wait_for_the_threads_of_its_parent(simulate):
    with simulate() as sim:
        sim.expect_unsimulated_threads()
        pools = [ProcessPoolExecutor(1, get_context("fork")) for _ in range(2)]
        assert [pool.submit(abs, -1).result() for pool in pools] == [1, 1]
        for pool in reversed(pools):
            pool.shutdown()


def test_a_function_has_the_same_switch_points_in_its_first_call(simulate, monkeypatch):
    def loop():
        turns = [1, 2]
        while True:
            if not turns:
                return
            turns.pop()

    points = []
    monkeypatch.setattr(source, "own_packages", {__name__.partition(".")[0]})
    monkeypatch.setattr(switches.Switches, "point", lambda self: points.append(turn))
    with simulate() as sim:
        sim.switch_threads([1000])
        for turn in range(3):
            thread = threading.Thread(target=loop, name=f"turn {turn}")
            thread.start()
            thread.join()
    assert points.count(0) == points.count(1) == points.count(2) >= 5
