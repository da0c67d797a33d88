"""What every rule is made of."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from kvconform.core.errors import clipped
from kvconform.core.source import Site
from kvconform.trace import ON_PREFILL, Operation, Rested, handlers_of

if TYPE_CHECKING:
    from kvconform.core.setups import EngineSetup
    from kvconform.rules.ledger import Ledger

Consequence = Literal["corruption", "crash", "hang", "leak", "waste", "delay"]
WARNINGS: tuple[Consequence, ...] = ("waste", "delay")
Place = tuple[str, str, str]
"""A rule, the function that breaks it, and the way in which it does."""
AT = " at: "
"""In a detail, divides the kind of failure from what may change when code is only renamed."""
_MAX_CHARACTERS = 2000
_MAX_EVIDENCE_CHARACTERS = 20_000


@dataclass(frozen=True)
class Violation:
    rule: str
    consequence: Consequence
    where: str
    message: str
    evidence: str = ""
    latent: bool = False
    """The consequence needs something more, which the run did not show."""
    detail: str = ""
    """Tells apart two ways in which one function breaks one rule."""

    @property
    def place(self) -> Place:
        return self.rule, self.where, self.detail

    @property
    def is_warning(self) -> bool:
        return self.consequence in WARNINGS or self.latent

    def fails(self, claims: Collection[str], strict: bool) -> bool:
        return strict or not self.is_warning or self.rule in claims


def readable(text: str) -> str:
    return text.replace(ON_PREFILL, " (prefill)")


class Checker:
    """One rule, for one example. Its docstring states the rule, and `kvconform rules` prints it.

    A method `on_<event>` sees each event of that type in `kvconform.trace`, before the ledger
    takes it in.
    """

    name: ClassVar[str]
    consequence: ClassVar[Consequence]
    takes: ClassVar[str] = "an engine"
    """What it takes to exercise the rule, for a report that says why it was not."""
    only_if_claimed: ClassVar[bool] = False
    """For promises that the connector contract does not ask for."""
    needs_race_detector: ClassVar[bool] = False
    """On hardware the same fault shows as wrong bytes, under another rule."""

    def __init_subclass__(cls) -> None:
        handlers_of(cls)

    def __init__(self, ledger: Ledger, violations: list[Violation]) -> None:
        self.ledger = ledger
        self.exercised = False
        self.exemptions: set[str] = set()
        self._violations = violations
        self._reported: Violation | None = None

    def setup(self) -> None:
        """Called before the example's first event, to make the state that the rule keeps."""

    @classmethod
    def statement(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    def exempt(self, reason: str) -> None:
        """Say that a check was due and was not made, so that the report can count it."""
        self.exemptions.add(reason)

    def fail(
        self,
        message: str,
        site: Site | None = None,
        evidence: str = "",
        consequence: Consequence | None = None,
        latent: bool = False,
        detail: str = "",
    ) -> None:
        self.exercised = True
        nowhere = self.ledger.subject.name
        violation = Violation(
            self.name,
            consequence or self.consequence,
            site.where if site else nowhere,
            clipped(readable(message), _MAX_CHARACTERS),
            clipped(readable(evidence), _MAX_EVIDENCE_CHARACTERS),
            latent,
            clipped(detail),
        )
        # A later breach mostly follows from the first, so it must be worse or add the place.
        if self._reported and (violation.is_warning or not self._reported.is_warning):
            if (
                self._reported.where != nowhere
                or site is None
                or self._reported.is_warning != violation.is_warning
            ):
                return
            self._violations.remove(self._reported)
        self._reported = violation
        self._violations.append(violation)

    def fail_on_contents(self, message: str, writer: Operation | None) -> None:
        """For wrong bytes, which point at whatever wrote them last."""
        if writer:
            self.fail(message, writer.site, f"written by {writer}", detail=writer.kind)
        else:
            self.fail(message, None)


class HostTierChecker(Checker):
    """For a rule that needs to know from the set-up what a host tier must hold."""

    takes = "a host tier of known size"

    def why_not_judged(self, setup: EngineSetup) -> str | None:
        """What else in a set-up turns the rule off."""
        return None

    def on_rested(self, event: Rested) -> None:
        ledger = self.ledger
        if ledger.engine and "host-tier" in ledger.subject.capabilities and not self.exercised:
            unknown = "in this set-up, it is not known what the host tier must hold"
            if reason := self.why_not_judged(ledger.engine) if ledger.tiered else unknown:
                self.exempt(reason)
