"""Rules on what a connector does after its storage has failed."""

from collections import Counter

from kvconform import trace
from kvconform.core import source
from kvconform.core.errors import describe
from kvconform.rules.checker import Checker, Requirement

FAILURES_OF_ONE_ENTRY = 3


class SurvivesIoErrors(Checker):
    """An I/O error in a file, a socket or a device copy fails a request or leads to recomputation,
    and does not end the engine or one of the connector's threads. Unless the connector claims this
    rule, an exception after such an error is a warning."""

    name, consequence = "survives-io-errors", "crash"
    requires = Requirement("an injected I/O error")
    excusing_conditions = ("io_error", "outage", "evict", "damage")

    def on_io_failed(self, event: trace.IoFailed) -> None:
        self.exercised = True

    def on_crashed(self, event: trace.Crashed) -> None:
        if self.ledger.excuse_for(event) == "an I/O error":
            cause = self.ledger.last_io_error
            message = f"{cause}, and the subject then raised {describe(event.error)}"
            stack, kind = source.stack_of(event.error), type(event.error).__name__
            self.fail(message, event.site, stack, latent=True, detail=kind)


class FailedEntryIsDropped(Checker):
    """The connector does not keep offering a prefix whose load has failed. The rule is broken
    by three failed loads of the same prefix with no new fault in between."""

    name, consequence = "failed-entry-is-dropped", "waste"
    requires = Requirement("a failed load")

    def setup(self) -> None:
        self._failures: Counter[int] = Counter()
        """By the hash of the prefix."""
        self._loads: dict[str, tuple[int, int, set[int]]] = {}
        """For each request, its load's prefix, the failures of that so far, and its blocks."""
        self._lookup: trace.LookedUp | None = None

    def on_disturbed(self, event: trace.Disturbed | trace.IoFailed) -> None:
        self._failures.clear()
        self._loads.clear()

    on_io_failed = on_disturbed

    def on_step_ended(self, event: trace.StepEnded) -> None:
        if not event.polled:  # an outage may be going on
            self._loads.clear()

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._lookup = event

    def on_granted(self, event: trace.Granted) -> None:
        is_a_pair = "prefill-decode" in self.ledger.subject.capabilities
        if event.external_tokens and self.ledger.engine and not is_a_pair:
            end = event.local_tokens + event.external_tokens
            prefix = self.ledger.requests[event.request].text.hashes[end - 1]
            blocks = {block for table in event.block_tables for block in table}
            self._loads[event.request] = prefix, self._failures[prefix], blocks

    def on_reported(self, event: trace.Reported) -> None:
        for request, (prefix, earlier, blocks) in list(self._loads.items()):
            if request in event.failed or blocks.intersection(event.invalid_blocks):
                self.exercised = True
                del self._loads[request]
                # Loads that were granted side by side count as one.
                self._failures[prefix] = max(self._failures[prefix], earlier + 1)
                if earlier + 1 == FAILURES_OF_ONE_ENTRY:
                    message = f"{request} was offered a prefix whose load had failed twice before"
                    self.fail(message, self._lookup.site if self._lookup else None)
            elif request in event.received or request in self.ledger.finished:
                del self._loads[request]
