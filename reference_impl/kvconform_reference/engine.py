"""The loop that joins the scheduler, the model and the worker."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from kvconform_reference.messages import Report, Step
from kvconform_reference.scheduler import Output, Scheduler
from kvconform_reference.worker import OffloadWorker

Model = Callable[[Step], dict[str, int]]
"""Launches a step's forward pass on the current stream, and samples for `step.sampling`."""


class Launched(NamedTuple):
    sampled: dict[str, int]
    report: Report
    forward_done: Any


class Engine:
    def __init__(self, scheduler: Scheduler, worker: OffloadWorker, model: Model) -> None:
        self.scheduler = scheduler
        self.worker = worker
        self.model = model
        self.in_flight: deque[Launched] = deque()

    def has_work(self) -> bool:
        return self.scheduler.has_work() or bool(self.in_flight)

    def step(self, aborting: str | None = None) -> list[Output]:
        if self.scheduler.has_work():
            step = self.scheduler.schedule()
            self.in_flight.append(self.launch(step))
            # Asynchronous scheduling launches a second step before it looks at the first.
            if self.scheduler.config.async_scheduling and step.work and len(self.in_flight) == 1:
                return []
        sampled, report, forward_done = self.in_flight.popleft()
        if forward_done is not None:
            forward_done.synchronize()
        if aborting:
            self.scheduler.abort(aborting)
        return self.scheduler.update(sampled, report)

    def launch(self, step: Step) -> Launched:
        sampled, forward_done = {}, None
        self.worker.before_forward(step.plan)
        if step.work:
            sampled = self.model(step)
            forward_done = self.worker.queue.accelerator.current_stream().record_event()
        return Launched(sampled, self.worker.after_forward(step.plan), forward_done)
