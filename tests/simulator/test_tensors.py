import contextlib

import pytest
import torch


def test_placement_follows_views_and_transfers(simulate):
    with simulate():
        cache = torch.zeros(4, 8, device="cuda")
        alias = torch.empty(0, device="cuda").set_(cache.untyped_storage())
        derived = [cache[1], cache.view(-1), alias, cache + 1, torch.empty_like(cache)]
        assert all(tensor.is_cuda for tensor in [*derived, cache.new_zeros(2), cache.cpu().cuda()])
        assert torch.empty_like(cache, device="cpu").device.type == "cpu"
        host = torch.arange(3)
        assert torch.as_tensor(host, device="cuda").is_cuda
        assert not host.is_cuda
        assert (host.is_pinned(), host.pin_memory().is_pinned()) == (False, True)
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        assert host.is_pinned()


PROGRAMS = {
    "matmul": lambda x, ids: (x @ x.T).relu(),
    "gather": lambda x, ids: x[ids].reshape(-1),
    "select": lambda x, ids: x.index_select(1, ids).contiguous(),
    "scatter": lambda x, ids: x.index_copy_(0, ids, x[:2] * 2),
    "mask": lambda x, ids: x[x > 7],
    "stack": lambda x, ids: torch.stack([x.T.reshape(4, 4), x]).to(torch.float16),
    "item": lambda x, ids: x * x.sum().item(),
    "max": lambda x, ids: x.max(dim=1).indices,
    "out": lambda x, ids: torch.add(x, 1, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_deferred_operators_give_what_the_cpu_gives(simulate, name, mode):
    def run(device):
        x = torch.arange(16.0).view(4, 4).to(device)
        return PROGRAMS[name](x, torch.tensor([3, 1], device=device)).tolist()

    expected = run("cpu")
    with simulate() as sim, mode():
        sim.hold("compute")
        assert run("cuda") == expected
    assert not sim.races + sim.crashes + sim.lost


WRITES = {
    "column": lambda cache, n: cache[:, n].fill_(1),
    "index": lambda cache, n: cache.index_put_((torch.tensor([n]),), cache.new_ones(1)),
    "index_copy": lambda cache, n: cache.index_copy_(
        0, torch.tensor([n], device="cuda"), cache.new_ones(1, 4)
    ),
}
READS = {"column": lambda cache, n: cache[:, n].clone()}


@pytest.mark.parametrize("same_place", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_only_the_bytes_really_touched_race(simulate, name, same_place):
    with simulate() as sim:
        cache = torch.zeros(4, 4, device="cuda")
        WRITES[name](cache, 1)
        with torch.cuda.stream(torch.cuda.Stream()):
            read = READS.get(name, lambda cache, n: cache[torch.tensor([n])])
            read(cache, 1 if same_place else 2)
    assert bool(sim.races) == same_place


@pytest.mark.parametrize(("pin", "racy"), [(True, True), (False, False)])
def test_only_a_pageable_source_may_be_reused_at_once(simulate, pin, racy):
    with simulate() as sim:
        host, target = torch.ones(4, pin_memory=pin), torch.zeros(4, device="cuda")
        target.copy_(host, non_blocking=True)
        host.fill_(2)
        assert target.tolist() == [2.0 if racy else 1.0] * 4
    assert bool(sim.races) == racy


@pytest.mark.parametrize(("non_blocking", "racy"), [(True, True), (False, False)])
def test_only_a_blocking_copy_may_be_read_at_once(simulate, non_blocking, racy):
    with simulate() as sim:
        host = torch.zeros(4)
        host.copy_(torch.ones(4, device="cuda"), non_blocking=non_blocking)
        host.sum()
    assert bool(sim.races) == racy


def test_copies_inside_a_custom_operator_are_deferred_too(simulate):
    library = torch.library.Library("kvconform_test", "DEF")
    library.define("refill(Tensor(a!) target) -> ()")
    library.impl("refill", lambda target: (target.fill_(1), None)[1], "CPU")
    with simulate() as sim:
        target = torch.zeros(1, device="cuda")
        torch.ops.kvconform_test.refill(target)
        assert sim.peek(target.data_ptr(), 4) == bytes(4)
        assert target.item() == 1


def test_a_device_tensor_has_no_numpy_view(simulate):
    with simulate(), pytest.raises(TypeError, match="cuda"):
        torch.zeros(1, device="cuda").numpy()
