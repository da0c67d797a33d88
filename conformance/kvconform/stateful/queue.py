"""The machine that drives a copy queue."""

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, invariant, rule

from kvconform.cases import actions
from kvconform.stateful.machine import Machine


class QueueMachine(Machine):
    """Stores and loads through a queue whose thread and streams lag."""

    suite, step_count = "queue", 15
    checked_by_name = ("distinct-event-per-store",)
    stores: Bundle[str] = Bundle("stores")

    @invariant()
    def distinct_event_per_store(self) -> None:
        """The event that a store waits for is not recorded again before the store has waited."""
        __tracebackhide__ = True
        self.check("distinct-event-per-store")

    @rule(target=stores, blocks=st.integers(1, 3), then_poll=st.booleans())
    def store(self, blocks: int = 1, then_poll: bool = False) -> str:
        """Computes the blocks, and submits their store at once."""
        job = self.generator.new_name()
        self.apply(actions.Store(job=job, blocks=blocks))
        if then_poll:
            self.poll()
        return job

    @rule(source=stores)
    def load(self, source: str) -> None:
        """If that store has been reported, and its slots not used again."""
        self.apply(actions.Load(job=self.generator.new_name(), source=source))

    @rule()
    def poll(self) -> None:
        self.apply(actions.Poll())

    @rule()
    def flush(self) -> None:
        self.apply(actions.Flush())

    @rule()
    def shutdown(self) -> None:
        self.apply(actions.Shutdown())
