import copy

import pytest
import torch

from kvconform_reference.prefetch_ring import PrefetchRing


@pytest.mark.parametrize(("group_size", "num_in_group"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("step", [1, 2, 3, 6])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_real_layers_compute_the_same_when_offloaded(
    simulate, count, step, group_size, num_in_group
):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(count)))
    offloaded, inputs = copy.deepcopy(model), torch.randn(2, 3)
    with simulate() as sim, torch.no_grad():
        ring = PrefetchRing(list(offloaded.cuda()), step, group_size, num_in_group)
        sim.hold("load")
        outputs = [offloaded(inputs.cuda()) for _ in range(3)]
        assert [output.tolist() for output in outputs] == [model(inputs).tolist()] * 3
    assert not sim.races
    assert len(ring.buffers) == 2 * min(step, len(ring.modules))
