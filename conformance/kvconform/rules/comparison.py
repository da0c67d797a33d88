"""The rule that a case goes no worse than on the code before the change."""

from dataclasses import dataclass, field

from kvconform import trace
from kvconform.rules.checker import Checker, Requirement, Violation
from kvconform.trace import readable


@dataclass
class Measures:
    """What one run of a case achieved, whatever policy lies behind it."""

    hit_tokens: dict[str, int] = field(default_factory=dict)
    """For each request, the audit's too: the tokens that it did not have to compute at first."""
    pages_stored: int = 0
    """Before the audit, whose requests differ with the hits."""
    requests_failed: int = 0

    def hits_beside(self, other: "Measures") -> dict[str, int]:
        """The hits of the requests that ran in both runs."""
        return {name: hit for name, hit in self.hit_tokens.items() if name in other.hit_tokens}


class NoWorseThanTheBase(Checker):
    """With `--against`, a case hits at least as many tokens as it does on the base, and no more of
    its requests fail. The case stores more pages only if it also hits more tokens."""

    name, consequence = "no-worse-than-the-base", "waste"
    requires = Requirement("`--against`")
    _is_auditing = False

    def setup(self) -> None:
        self.measures = Measures()

    def on_forwarded(self, event: trace.Forwarded) -> None:
        self.measures.hit_tokens.setdefault(event.request, event.start)

    def on_stored(self, event: trace.Stored) -> None:
        if event.page and not self._is_auditing:
            self.measures.pages_stored += event.copies_begun

    def on_request_failed(self, event: trace.RequestFailed) -> None:
        self.measures.requests_failed += 1

    def on_audit_began(self, event: trace.AuditBegan) -> None:
        self._is_auditing = True

    @classmethod
    def judge(cls, ours: Measures, base: Measures, subject: str) -> Violation | None:
        here, there = ours.hits_beside(base), base.hits_beside(ours)
        gain = sum(here.values()) - sum(there.values())
        if ours.requests_failed > base.requests_failed:
            detail = "failed requests"
            message = (
                f"{ours.requests_failed} requests failed, and {base.requests_failed} on the base"
            )
        elif gain < 0:
            detail, name = "hits", min(here, key=lambda name: here[name] - there[name])
            message = f"{name} hit {here[name]} tokens, and {there[name]} on the base"
        elif not gain and ours.pages_stored > base.pages_stored:
            detail = "stores"
            message = (
                f"{ours.pages_stored} pages were stored, and {base.pages_stored} on the base, "
                "for the same hits"
            )
        else:
            return None
        return Violation(cls.name, cls.consequence, subject, readable(message), detail=detail)
