"""Rules on KV that is right for the tokens, but not this request's to have."""

from kvconform import trace
from kvconform.core.errors import describe
from kvconform.rules.checker import Checker, Requirement


class KeysIsolateTenants(Checker):
    """KV that was computed with one cache salt, LoRA adapter or image is never served to a request
    that has another."""

    name, consequence = "keys-isolate-tenants", "corruption"
    requires = Requirement("a second cache salt, adapter or image")

    def setup(self) -> None:
        self._first_tenants: dict[int, object] = {}
        """For each token that has begun a prompt."""

    def on_submitted(self, event: trace.Submitted) -> None:
        tenant = event.text.tenant
        self.exercised |= self._first_tenants.setdefault(event.text.tokens[0], tenant) != tenant

    def on_wrong_kv(self, event: trace.WrongKV) -> None:
        if event.is_another_tenants:
            message = f"{event.description}: the same tokens, under another salt, adapter or image"
            self.fail_on_contents(message, event.last_writer)


class HonoursCacheOptOut(Checker):
    """No KV is loaded for a request that has `skip_reading_prefix_cache`, such as a request for
    prompt logprobs."""

    name, consequence = "honours-cache-opt-out", "corruption"
    requires = Requirement("a request that opts out")
    _lookup: trace.LookedUp | None = None

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._lookup = event
        self.exercised |= self.ledger.requests[event.request].skips_cache

    def on_granted(self, event: trace.Granted) -> None:
        record = self.ledger.requests.get(event.request)
        if record and record.skips_cache and event.external_tokens:
            message = f"{event.request} opted out of cache reads, but KV was loaded for it"
            self.fail(message, self._lookup.site if self._lookup else None)


class KeysIsolateModels(Checker):
    """Two engines over one store share no KV if their model or dtype differs. If their tensor
    parallelism differs, they share KV only by giving each rank its own heads. Unless the connector
    claims this rule, a breach is a warning, since a deployment can give each engine its own
    store."""

    name, consequence = "keys-isolate-models", "corruption"
    requires = Requirement("a second engine with another model")
    excusing_conditions = ("second_engine",)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self.exercised |= bool(self.ledger.engine and self.ledger.engine.second_engine != "same")

    def on_wrong_kv(self, event: trace.WrongKV | trace.Crashed) -> None:
        if self.ledger.engine and self.ledger.excuse_for(event) == "another model":
            differs = self.ledger.engine.second_engine
            harm = event.description if isinstance(event, trace.WrongKV) else describe(event.error)
            message = f"a request was given KV from an engine with another {differs}: {harm}"
            self.fail(message, None, latent=True, detail=differs)

    on_crashed = on_wrong_kv
