"""Each suite as a Hypothesis state machine, to run or extend. See docs/guides/machines.md."""

from kvconform.results.messages import View
from kvconform.stateful.engine import LifecycleMachine, Request, StoresMachine
from kvconform.stateful.errors import CheckFailed, Inconclusive, SubjectLost
from kvconform.stateful.queue import QueueMachine
from kvconform.stateful.ring import RingMachine

__all__ = [
    "CheckFailed",
    "Inconclusive",
    "LifecycleMachine",
    "QueueMachine",
    "Request",
    "RingMachine",
    "StoresMachine",
    "SubjectLost",
    "View",
]
