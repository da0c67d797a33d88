from kvconform_reference.request import Request
from kvconform_reference.scheduler import Output, Scheduler


class LeaksAbortedLoad(Scheduler):
    """Forgets the blocks of a request that was aborted mid-load."""

    def end_load(self, request: Request, failed: bool) -> list[Output]:
        if request.finished:
            request.block_tables = []
        return super().end_load(request, failed)
