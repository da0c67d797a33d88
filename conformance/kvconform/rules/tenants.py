"""Rules on KV that is right for the tokens, but not this request's to have."""

from kvconform import trace
from kvconform.rules.checker import Checker


class KeysIsolateTenants(Checker):
    """KV that was computed under one cache salt or LoRA adapter is never served under another."""

    name, consequence = "keys-isolate-tenants", "corruption"

    def on_submitted(self, event: trace.Submitted) -> None:
        others = (record.text for record in self.ledger.requests.values())
        self.exercised = self.exercised or any(other.is_twin_of(event.text, 1) for other in others)

    def on_wrong_kv(self, event: trace.WrongKV) -> None:
        if event.is_another_tenants:
            message = f"{event.description}: the same tokens, under another salt or adapter"
            self.fail_on_contents(message, event.last_writer)


class HonoursCacheOptOut(Checker):
    """A request that opts out of cache reads, as one for prompt logprobs does, loads nothing."""

    name, consequence = "honours-cache-opt-out", "corruption"
    _lookup: trace.LookedUp | None = None

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._lookup = event
        self.exercised |= self.ledger.requests[event.request].skips_cache

    def on_granted(self, event: trace.Granted) -> None:
        record = self.ledger.requests.get(event.request)
        if record and record.skips_cache and event.external_tokens:
            message = f"{event.request} opted out of cache reads, yet was given a load"
            self.fail(message, self._lookup.site if self._lookup else None)
