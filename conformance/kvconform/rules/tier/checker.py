"""What the rules on a host tier have in common."""

from kvconform import trace
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import HOST_TIER, Checker
from kvconform.rules.tier.model import TierModel


class TierChecker(Checker):
    requires, relies_on_capacity = HOST_TIER, True
    is_auditing = False

    @property
    def tier(self) -> TierModel:
        return self.ledger.tier

    @property
    def known_setup(self) -> EngineSetup | None:
        """The set-up, if the model covers it and the tier stores only whole pages."""
        return self.tier.setup if self.tier.stores_whole_pages else None

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self.is_auditing = True

    def on_rested(self, event: trace.Rested) -> None:
        if self.tier.blocks and not (self.known_setup or self.exercised):
            self.exempt("in this set-up, it is not known what the host tier must hold")
