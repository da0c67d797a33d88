"""The machine that drives a ring of buffers for prefetched weights."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from kvconform.cases import actions
from kvconform.stateful.machine import Machine, offers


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

    @precondition(lambda self: "graphs" in self.generator.subject.capabilities)
    @rule(times=st.integers(1, 3))
    def replay_a_graph(self, times: int = 1) -> None:
        self.apply(actions.Forward(times=times, graph=True))

    @precondition(offers("fail_forward"))
    @rule(nth=st.integers(1, 6))
    def fail_a_pass(self, nth: int = 1) -> None:
        self.apply(actions.FailForward(nth=nth))
        self.forward()

    @precondition(offers("reload"))
    @rule()
    def reload_the_weights(self) -> None:
        self.apply(actions.Reload())
        self.forward()
