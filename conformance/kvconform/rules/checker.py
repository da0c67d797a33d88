"""The base class of the rules, and the violation that a rule reports."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from kvconform.core.errors import clipped
from kvconform.core.source import Site
from kvconform.trace import Operation, handlers_of, readable

if TYPE_CHECKING:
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


class Requirement(NamedTuple):
    """What a rule needs in order to be exercised, for a report that says why it was not."""

    description: str
    declared_as: Literal["host_tier", "queue"] | None = None
    """The key under `[capabilities]` that provides it."""


HOST_TIER = Requirement("a CPU tier of known size", "host_tier")
COPY_QUEUE = Requirement("a copy queue", "queue")


class Checker:
    """One rule, for one example. Its docstring states the rule, and `kvconform rules` prints it.

    A method `on_<event>` sees each event of that type in `kvconform.trace`, before the ledger
    takes it in.
    """

    name: ClassVar[str]
    consequence: ClassVar[Consequence]
    requires: ClassVar[Requirement] = Requirement("an engine")
    only_if_claimed: ClassVar[bool] = False
    """For promises that the connector contract does not ask for."""
    needs_race_detector: ClassVar[bool] = False
    """It runs only on the simulator. On hardware a race shows as wrong bytes, in another rule."""

    relies_on_capacity: ClassVar[bool] = False
    """Whether its verdict may change with how much the host tier really holds."""

    excusing_conditions: ClassVar[Collection[str]] = ()
    """Its warning stands only if the case does not fail without these."""

    def __init_subclass__(cls) -> None:
        handlers_of(cls)

    def __init__(self, ledger: Ledger, violations: list[Violation]) -> None:
        self.ledger = ledger
        self.exercised = False
        self.exemptions: set[str] = set()
        self._violations = violations
        self._reported: Violation | None = None
        self._is_about_contents = False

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

    def withdraw_wrong_contents(self) -> None:
        """Withdraws a report of wrong bytes, so that the race behind them can be reported."""
        if self._reported and self._is_about_contents:
            self._violations.remove(self._reported)
            self._reported, self._is_about_contents = None, False

    def fail_on_contents(self, message: str, writer: Operation | None) -> None:
        """Reports wrong bytes, at the line that wrote them last."""
        self._is_about_contents = self._is_about_contents or not self._reported
        if writer:
            self.fail(message, writer.site, f"written by {writer}", detail=writer.kind)
        else:
            self.fail(message, None)
