"""What `computed-is-stored` asks of a tier that stores only on preemption."""

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import Checker
from kvconform.rules.tier.model import FAULT, FULL


class Victims:
    """Checks that a preempted request resumes from the tier with all of its whole chunks."""

    def __init__(self, rule: Checker, setup: EngineSetup) -> None:
        self._rule, self._ledger, self._setup = rule, rule.ledger, setup
        self._expected: dict[str, int] = {}
        """For each victim, the tokens that each of its lookups must hit."""
        self._has_transferred: set[str] = set()
        self._is_resetting = False

    def on_granted(self, event: trace.Granted) -> None:
        self._has_transferred.add(event.request)

    def on_cache_reset(self, event: trace.CacheReset) -> None:
        self._is_resetting = True

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._is_resetting = False

    def _why_not_due(self, request: str) -> str | None:
        ledger, setup = self._ledger, self._setup
        lengths = (record.prompt_tokens + record.max_tokens for record in ledger.requests.values())
        if sum(map(setup.blocks_for, lengths)) > ledger.tier.blocks:
            return FULL
        if ledger.tier.had_a_fault or ledger.tier.trusted_since:
            return FAULT
        if ledger.requests[request].skips_cache or ledger.requests[request].has_later_turns:
            return "a preempted request that skips the cache or streams need not resume from it"
        return None

    def on_preempted(self, event: trace.Preempted) -> None:
        self._expected.pop(event.request, None)
        if self._is_resetting:
            self._rule.exempt(FAULT)
        elif event.request in self._has_transferred:
            self._rule.exempt("a preempted request may have had a transfer in flight")
        else:
            # Under asynchronous scheduling, the last token may not have been confirmed yet.
            computed = self._ledger.requests[event.request].computed.stop - self._setup.stages
            self._expected[event.request] = computed - computed % self._setup.alignment
        self._has_transferred.add(event.request)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        if not isinstance(event.hit_tokens, int) or self._expected.get(event.request, 0) <= 0:
            return
        expected = self._expected[event.request]
        if reason := self._why_not_due(event.request):
            self._rule.exempt(reason)
            return
        self._rule.exercised = True
        if (hit := event.local_tokens + event.hit_tokens) < expected:
            message = (
                f"{event.request} was preempted with {expected} tokens that the tier should have "
                f"stored, but it resumed with {hit}"
            )
            self._rule.fail(message, event.site, detail="victim")
