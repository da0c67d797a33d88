"""Rules on the bytes themselves."""

from kvconform import trace
from kvconform.rules.checker import HOST_TIER, Checker, Requirement


class StoreOnlyValidKV(Checker):
    """Each stored page is a whole page of KV that the model computed. A page is one layer's part of
    a block."""

    name, consequence = "store-only-valid-kv", "corruption"
    requires = HOST_TIER

    def on_stored(self, event: trace.Stored) -> None:
        # Other connectors may copy a block that is partly filled and publish only that part.
        if not self.ledger.tier.stores_whole_pages:
            if event.page is None:
                self.exempt(
                    "the connector may store a partly filled block and offer only that part"
                )
            return
        self.exercised = True
        if event.page is None:
            message = f"block {event.block} was stored, but its page {event.invalid_content}"
            self.fail(message, event.operation.site, f"read by {event.operation}")


class LoadedKVCorrect(Checker):
    """Every slot that attention reads holds the KV that this layer computes for the request's exact
    prefix with the current weights."""

    name, consequence = "loaded-kv-correct", "corruption"
    requires = Requirement("a load")

    def on_granted(self, event: trace.Granted) -> None:
        self.exercised |= event.external_tokens > 0

    def on_wrong_kv(self, event: trace.WrongKV) -> None:
        if not self.ledger.excuse_for(event):
            self.fail_on_contents(event.description, event.last_writer)
