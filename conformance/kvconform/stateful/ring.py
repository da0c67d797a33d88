"""The machine that drives a ring of buffers for prefetched weights."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from kvconform.cases import actions
from kvconform.stateful.machine import Machine


class RingMachine(Machine):
    """Forward passes over modules whose weights share a few buffers on the device."""

    suite, step_count = "ring", 4
    checked_by_name = ("slot-ownership",)

    @invariant()
    def slot_ownership(self) -> None:
        """A module computes from its own weights, and its slot is not refilled meanwhile."""
        __tracebackhide__ = True
        self.check("slot-ownership")

    @rule(times=st.integers(1, 3))
    def forward(self, times: int = 1) -> None:
        self.apply(actions.Forward(times=times))
