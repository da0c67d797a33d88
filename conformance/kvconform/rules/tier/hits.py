"""Rules on hits that should have come."""

from __future__ import annotations

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.ledger import RequestRecord
from kvconform.rules.tier.checker import TierChecker
from kvconform.rules.tier.model import DRAFTS, FAULT, FULL


class _HitsWhatIsResident(TierChecker):
    def _tokens_due(self, event: trace.LookedUp, setup: EngineSetup) -> int:
        """The longest hit for which all pages must be resident."""
        record, step = self.ledger.requests[event.request], setup.alignment
        # A drafter's KV at a block's end depends on what follows, so vLLM backs off from there.
        slack = step if setup.draft_tokens else 0
        for end in range((event.num_tokens - 1) // step * step - slack, 0, -step):
            answers = {self.tier.residency(record, last) for last in {end, end + slack}}
            if {answer.state for answer in answers} == {"must"}:
                self.exercised = True
                return end
            self.exemptions.update(answer.reason for answer in answers if answer.reason)
        return 0


class StoresAreReusable(_HitsWhatIsResident):
    """If the CPU tier was never full, a prompt must hit up to the last aligned boundary for which
    all pages were stored. With speculative tokens, the hit may end one boundary earlier. A disk
    tier must serve what the CPU tier has evicted, whatever resets and faults came before the
    store."""

    name, consequence = "stores-are-reusable", "waste"

    def _has_a_fork(self, record: RequestRecord) -> bool:
        """Whether another prompt forks from this one. With speculative tokens, their last shared
        page has the same bytes here, but another key."""
        tokens = record.text.tokens
        others = (other.text.tokens for other in self.ledger.requests.values())
        return any(other[0] == tokens[0] and other != tokens for other in others)

    def on_looked_up(self, event: trace.LookedUp) -> None:
        setup, tier = self.known_setup, self.tier
        is_judged = tier.is_shown_by(event) and not tier.period.admitted
        if not (setup and is_judged) or tier.why_it_may_have_dropped == FULL:
            return
        if setup.draft_tokens and self._has_a_fork(self.ledger.requests[event.request]):
            self.exempt("with speculative tokens, a fork's last shared page has another key")
        elif event.hit_tokens < (due := self._tokens_due(event, setup)):
            message = f"{due} tokens of {event.request} were stored, but {event.hit_tokens} hit"
            self.fail(message, event.site, detail="short" if event.hit_tokens else "miss")

    def on_disk_probed(self, event: trace.DiskProbed) -> None:
        self.exercised = True
        if event.hit_tokens < event.tokens:
            message = (
                f"{event.tokens} tokens of {event.request} were stored and had left the host "
                f"tier, but the disk tier served {event.hit_tokens}"
            )
            self.fail(message, None, detail="disk")


class EvictsLeastRecent(_HitsWhatIsResident):
    """In a full LRU tier, a prefix must still hit if it fits in the tier together with every block
    that was used at the same time or later. So the end of a prompt is evicted before its start. A
    request counts as using its whole prompt, including the part that hits on the GPU."""

    name, consequence = "evicts-least-recent", "waste"

    def on_looked_up(self, event: trace.LookedUp) -> None:
        setup, tier = self.known_setup, self.tier
        is_judged = tier.is_shown_by(event) and tier.why_it_may_have_dropped == FULL
        if setup and is_judged and event.hit_tokens < (due := self._tokens_due(event, setup)):
            message = (
                f"{event.request} hit {event.hit_tokens} tokens, although its first {due} tokens "
                "fit in the CPU tier with every block that was used since"
            )
            self.fail(message, event.site)


class MatchesLocalHits(TierChecker):
    """A prefix that hit on the GPU must hit in the CPU tier after the GPU evicts it, if the tier
    stores eagerly and has room. That includes the sliding window or the Mamba state at the end of
    the prefix. The tier need not store a Mamba state from the middle of a block, but if it does, it
    must store the KV of that partial block too."""

    name, consequence = "matches-local-hits", "waste"

    def setup(self) -> None:
        self._served: set[tuple[int, int]] = set()
        """The length and the prefix hash of each local hit."""
        self._has_begun: set[str] = set()
        """Requests that have had a load or a forward pass."""

    def _note_a_local_hit(self, request: str, tokens: int) -> None:
        setup, record = self.tier.setup, self.ledger.requests.get(request)
        if setup and record and tokens and not self.is_auditing:
            unit = setup.hit_unit if setup.blocks_per_chunk == 1 else setup.alignment
            if tokens % unit == 0:
                self._served.add((tokens, record.text.hashes[tokens - 1]))

    def on_granted(self, event: trace.Granted) -> None:
        if event.external_tokens:
            self._has_begun.add(event.request)

    def on_forwarded(self, event: trace.Forwarded) -> None:
        # A connector is told of whole blocks only, so a partial one shows in where the pass starts.
        if event.request not in self._has_begun:
            self._has_begun.add(event.request)
            self._note_a_local_hit(event.request, event.start)

    def _why_not_due(self, setup: EngineSetup, record: RequestRecord, end: int) -> str | None:
        ledger, tier = self.ledger, self.tier
        if setup.lazy or setup.draft_tokens:
            return DRAFTS if setup.draft_tokens else "a lazy tier stores only under pressure"
        states = (layer for layer in ledger.model.layers if layer.is_state)
        if end % setup.largest_block and not any(ledger.was_stored(record, s, end) for s in states):
            return "a tier need not store a state from within a block"
        if any(
            other.was_cut_short or other.has_later_turns or end > other.prompt_tokens
            for other in ledger.requests.values()
            if other.text.hashes[end - 1] == record.text.hashes[end - 1]
            and end <= other.prompt_tokens + other.max_tokens
        ):
            return "what the GPU served was computed in an output, or cut short"
        return FAULT if tier.trusted_since else tier.why_it_may_have_dropped

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self._note_a_local_hit(event.request, event.local_tokens)
        if (
            not ((setup := self.tier.setup) and self.tier.is_shown_by(event))
            or self.tier.period.admitted
        ):
            return
        record = self.ledger.requests[event.request]
        for end, key in sorted(self._served, reverse=True):
            if end >= event.num_tokens or record.text.hashes[end - 1] != key:
                continue
            if reason := self._why_not_due(setup, record, end):
                self.exempt(reason)
                continue
            self.exercised = True
            if event.hit_tokens < end:
                message = (
                    f"the first {end} tokens of {event.request} had hit on the GPU, but once it "
                    f"had evicted them, only {event.hit_tokens} hit in the CPU tier"
                )
                self.fail(message, event.site, detail="partial" * bool(end % setup.largest_block))
