import ctypes

import pytest
import torch

from kvconform.core.errors import Unmodelled
from kvconform.sim.simulation import DeviceError, active
from kvconform.trace import Restarted


def filled(value, size=4):
    return torch.full((size,), value, device="cuda")


def pinned(size=4):
    return torch.zeros(size, dtype=torch.int64, pin_memory=True)


def unseen(tensor):
    """The bytes as they are now, by a way that neither waits nor counts as an access."""
    return list((ctypes.c_int64 * tensor.numel()).from_address(tensor.data_ptr()))


def test_an_operation_reads_its_input_when_it_runs(simulate):
    with simulate() as sim:
        source, host, side = filled(1), pinned(), torch.cuda.Stream()
        sim.hold("store")
        with torch.cuda.stream(side):
            host.copy_(source, non_blocking=True)
        source.fill_(2)
        sim.settle(0)
        assert unseen(host) == [0] * 4
        assert sim.release("store")
    assert unseen(host) == [2] * 4
    [race] = sim.races
    assert race.first.operation.site.path.endswith("test_streams.py")
    assert race.second.operation.site.line == race.first.operation.site.line + 1


@pytest.mark.parametrize("schedule", [(), (1,), (2, 0, 1), (0, 0, 3)])
@pytest.mark.parametrize("edge", [None, "event", "stream", "synchronize", "query"])
def test_a_missing_wait_is_a_race_in_any_order(simulate, edge, schedule):
    with simulate(schedule) as sim:
        source, host, side = filled(0), pinned(), torch.cuda.Stream()
        source.fill_(7)
        written = torch.cuda.current_stream().record_event()
        if edge == "event":
            side.wait_event(written)
        elif edge == "stream":
            side.wait_stream(torch.cuda.current_stream())
        elif edge == "synchronize":
            written.synchronize()
        elif edge == "query":
            while not written.query():
                pass
        with torch.cuda.stream(side):
            host.copy_(source, non_blocking=True)
    assert bool(sim.races) == (edge is None)
    assert edge is None or unseen(host) == [7] * 4


def test_a_wait_binds_to_the_record_that_is_current_when_it_is_called(simulate):
    with simulate() as sim:
        first, second, side, event = filled(0), filled(0), torch.cuda.Stream(), torch.cuda.Event()
        first.fill_(1)
        event.record()
        side.wait_event(event)
        second.fill_(2)
        event.record()
        with torch.cuda.stream(side):
            first.clone()
            second.clone()
    assert [race.address for race in sim.races] == [second.data_ptr()]


def test_an_unrecorded_event_is_complete_and_orders_nothing(simulate):
    with simulate() as sim:
        data, side, event = filled(0), torch.cuda.Stream(), torch.cuda.Event()
        data.fill_(1)
        assert event.query()
        event.synchronize()
        side.wait_event(event)
        with torch.cuda.stream(side):
            data.clone()
    assert sim.races


def test_a_hold_yields_only_to_what_the_host_waits_for(simulate):
    with simulate() as sim:
        source, host, side = filled(1), pinned(), torch.cuda.Stream()
        other = filled(0)
        sim.hold("compute")
        sim.hold("store")
        with torch.cuda.stream(side):
            host.copy_(source, non_blocking=True)
        other.fill_(5)
        awaited = torch.cuda.current_stream().record_event()
        other.fill_(6)
        awaited.synchronize()
        assert (unseen(other), unseen(host)) == ([5] * 4, [0] * 4)


def test_a_hold_that_stops_nothing_is_unmet(simulate):
    with simulate() as sim:
        sim.hold("load")
        filled(0).fill_(1)
        sim.settle(0)
        assert not sim.release("load")


def test_the_stream_pool_wraps_round(simulate):
    with simulate():
        streams = [torch.cuda.Stream() for _ in range(33)]
        assert len(set(streams)) == 32
        assert streams[32] == streams[0] != torch.cuda.current_stream()


def test_rewriting_the_same_bytes_is_no_race(simulate):
    with simulate() as sim:
        data = filled(3)
        data.fill_(3)
        with torch.cuda.stream(torch.cuda.Stream()):
            data.clone()
    assert not sim.races


@pytest.mark.parametrize(("reads_early", "racy"), [(False, False), (True, True)])
def test_a_batch_copy_that_may_read_early_overtakes_waits(simulate, reads_early, racy):
    with simulate() as sim:
        source, host, target = filled(1), pinned(), filled(0)
        host.copy_(source, non_blocking=True)
        pointers = [torch.tensor([n]) for n in (host.data_ptr(), target.data_ptr(), host.nbytes)]
        torch.ops._C_cache_ops.swap_blocks_batch(*pointers, reads_early)
    assert bool(sim.races) == racy
    assert unseen(target) == [1] * 4


def test_a_missing_kernel_may_be_probed_for(simulate):
    with simulate() as sim:
        assert not hasattr(torch.ops._C, "some_kernel")
    assert not sim.lost


def test_a_wild_pointer_is_a_device_error(simulate):
    with simulate():
        host, target = pinned(), filled(0)
        pointers = [torch.tensor([n]) for n in (host.data_ptr(), target.data_ptr() + 8, 32)]
        with pytest.raises(RuntimeError, match="illegal memory access"):
            torch.ops._C_cache_ops.swap_blocks_batch(*pointers)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: torch.cuda.memory_snapshot(), "torch.cuda.memory_snapshot"),
        (lambda: torch.cuda.CUDAGraph(), "torch.cuda.CUDAGraph"),
        (lambda: torch.cuda.Event().cuda_event, "Event.cuda_event"),
        (lambda: ctypes.CDLL("libcudart.so").cudaMallocManaged(), "cudaMallocManaged"),
        (lambda: ctypes.CDLL("libcudart.so.13").cudaIpcGetMemHandle(), "cudaIpcGetMemHandle"),
        (lambda: torch.ops._C_cache_ops.reshape_and_cache(), "reshape_and_cache"),
        (lambda: torch.zeros(1, device="cuda:1"), "second device"),
        (lambda: filled(0).untyped_storage()._share_cuda_(), "CUDA IPC"),
    ],
)
def test_an_unmodelled_call_is_named(simulate, call, name):
    with simulate() as sim, pytest.raises(Unmodelled):
        call()
    [lost] = sim.lost
    assert name in lost.reason


@pytest.mark.parametrize("schedule", [(1,), (0, 0, 0, 0, 1)])
def test_a_finaliser_within_an_operation_does_not_let_the_next_one_overtake(simulate, schedule):
    def finaliser(mismatch):
        for _ in range(5):
            event.query()  # like a shared lock, a moment at which something else may run

    with simulate(schedule) as sim:
        block = filled(1)
        event = torch.cuda.current_stream().record_event()
        sim.hold("compute")
        sim.compare("a read", [(block.data_ptr(), bytes(8))], finaliser)
        block.fill_(2)
        sim.release("compute")
        sim.settle(0)
    assert unseen(block) == [2] * 4
    assert not sim.races


@pytest.mark.parametrize(("waits_for_the_rewrite", "races"), [(False, 1), (True, 0)])
def test_writing_the_same_bytes_again_undoes_no_race(simulate, waits_for_the_rewrite, races):
    with simulate() as sim:
        buffer = torch.zeros(1, dtype=torch.int8, device="cuda")
        torch.cuda.synchronize()
        writer, rewriter, reader = (torch.cuda.Stream() for _ in range(3))
        run = [(buffer.data_ptr(), b"\x01")]
        for stream in (writer, rewriter):
            with stream:
                sim.write("write", run)
            sim.settle(0)
        if waits_for_the_rewrite:
            reader.wait_stream(rewriter)
        with reader:
            sim.compare("read", run, print)
    assert len(sim.races) == races


def test_a_copy_past_the_end_of_pinned_memory_fails_and_a_pageable_one_does_not(simulate):
    with simulate() as session:
        device, whole = (
            torch.ones(64, dtype=torch.uint8, device="cuda"),
            torch.zeros(128, dtype=torch.uint8),
        )
        pinned = torch.zeros(64, dtype=torch.uint8).pin_memory()

        def store(address):
            active().copy([device.data_ptr()], [address], [64])

        store(pinned.data_ptr())
        store(whole.data_ptr())
        torch.cuda.synchronize()
        assert whole[:64].all()
        with pytest.raises(DeviceError, match="illegal memory access"):
            store(pinned.data_ptr() + 32)
        assert len(session.crashes) == 1


def test_memory_that_an_earlier_engine_left_registered_can_be_registered_again(simulate):
    with simulate():
        memory = torch.zeros(64, dtype=torch.uint8)

        def register():
            return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), 64, 0))

        assert (register(), register()) == (0, 712)
        active().trace.emit(Restarted())
        assert (register(), register()) == (0, 712)
