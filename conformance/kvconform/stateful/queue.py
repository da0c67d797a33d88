"""The machine that drives a copy queue."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, initialize, invariant, multiple, precondition, rule

from kvconform.cases import actions
from kvconform.stateful.machine import Machine
from kvconform.stateful.strategies import schedules, setups
from kvconform.trace import Role

block_counts = st.integers(1, 3)
_ACTIONS_BEFORE_SHUTDOWN = 8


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

    @initialize(
        target=stores,
        setup=setups,
        schedule=schedules,
        held=st.sampled_from((None, "thread", "compute", "store", "load")),
        blocks=st.lists(block_counts, min_size=1, max_size=3).map(tuple),
    )
    def start(  # type: ignore[override]
        self,
        setup: dict[str, Any],
        schedule: Sequence[int] = (),
        held: Role | None = None,
        blocks: Sequence[int] = (),
    ) -> Any:
        """Hypothesis turns many rules off in each example, so every one begins with stores."""
        super().start(setup, schedule)
        if held:
            self.hold(held)
        return multiple(*map(self.store, blocks))

    @rule(target=stores, blocks=block_counts, then_poll=st.booleans())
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

    @precondition(lambda self: self.actions_taken >= _ACTIONS_BEFORE_SHUTDOWN)
    @rule()
    def shutdown(self) -> None:
        """Little can follow it, so it never comes early."""
        self.apply(actions.Shutdown())
