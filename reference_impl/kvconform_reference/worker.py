"""The worker's side of offloading: carries out a plan around the forward pass, and reports."""

from kvconform_reference.event_queue import EventQueue
from kvconform_reference.messages import Plan, Report, Transfer


class OffloadWorker:
    def __init__(self, queue: EventQueue, sync_load: bool) -> None:
        self.queue = queue
        self.sync_load = sync_load
        self.in_flight: dict[int, Transfer] = {}
        self.held: list[str] = []

    def before_forward(self, plan: Plan) -> None:
        if plan.flush:
            self.queue.flush()
        for load in plan.loads:
            self.submit(load)
        if plan.loads and self.sync_load:
            self.wait_for_loads()

    def wait_for_loads(self) -> None:
        self.queue.flush()

    def after_forward(self, plan: Plan) -> Report:
        self.start_stores(plan)
        return self.report()

    def start_stores(self, plan: Plan) -> None:
        for store in plan.stores:
            self.submit(store)
        self.held += plan.held

    def submit(self, transfer: Transfer) -> None:
        self.in_flight[transfer.job] = transfer
        self.queue.submit(transfer.job, transfer.is_store, transfer.blocks, transfer.slots)

    def report(self) -> Report:
        report = Report(self.queue.poll())
        for job, succeeded in report.jobs.items():
            transfer = self.in_flight.pop(job)
            if transfer.is_store:
                continue
            report.received += [] if self.sync_load else [transfer.request]
            report.failed += [] if succeeded else [transfer.request]
        storing = {transfer.request for transfer in self.in_flight.values() if transfer.is_store}
        report.sent = [request for request in self.held if request not in storing]
        self.held = [request for request in self.held if request in storing]
        return report
