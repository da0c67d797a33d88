"""What may be captured in a CUDA graph. The device probes check what a replay does."""

import pytest
import torch


def test_only_a_copy_of_pinned_memory_can_be_captured(simulate):
    with simulate() as session:
        on_device, pageable = torch.zeros(4, device="cuda"), torch.ones(4)
        pinned = pageable.pin_memory()
        session.capture(lambda: on_device.copy_(pinned, non_blocking=True))()
        assert on_device.tolist() == [1] * 4
        with pytest.raises(RuntimeError, match="only pinned host memory"):
            session.capture(lambda: on_device.copy_(pageable, non_blocking=True))
