from kvconform_reference.messages import Plan, Report
from kvconform_reference.worker import OffloadWorker


class SyncLoadWithoutWait(OffloadWorker):
    """Lets the forward pass run beside a synchronous load."""

    def wait_for_loads(self) -> None:
        pass


class SendsUnheld(OffloadWorker):
    """Reports a request sent whenever a store of it ends."""

    def report(self) -> Report:
        stores = {job: t.request for job, t in self.in_flight.items() if t.is_store}
        report = super().report()
        report.sent = sorted({*report.sent, *(stores[job] for job in report.jobs if job in stores)})
        return report


class FailedLoadNeverReceived(OffloadWorker):
    """Reports a failed load as failed only, so its request waits for ever."""

    def report(self) -> Report:
        report = super().report()
        report.received = [request for request in report.received if request not in report.failed]
        return report


class FailsEveryLoad(OffloadWorker):
    """Takes each load for failed, as one whose handshake never succeeds would."""

    def report(self) -> Report:
        report = super().report()
        report.failed = sorted({*report.failed, *report.received})
        return report


class NeverSends(OffloadWorker):
    """Loses track of held requests."""

    def start_stores(self, plan: Plan) -> None:
        super().start_stores(Plan(stores=plan.stores))


class SlowReports(OffloadWorker):
    """Looks for completions on every sixteenth step only."""

    steps = 0

    def report(self) -> Report:
        self.steps += 1
        return Report() if self.steps % 16 else super().report()
