"""What every rule is made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from kvconform.source import Site
from kvconform.trace import Operation

if TYPE_CHECKING:
    from kvconform.rules.ledger import Ledger

Consequence = Literal["corruption", "crash", "hang", "leak", "waste", "delay"]
MILD: tuple[Consequence, ...] = ("waste", "delay")
Place = tuple[str, str, str]
"""A rule, the function that breaks it, and the way in which it does."""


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
    def mild(self) -> bool:
        return self.consequence in MILD or self.latent


class Checker:
    """One rule, for one example. Its docstring states the rule, and `kvconform rules` prints it.

    A method `on_<event>` sees each event of that type, before the ledger takes it in.
    """

    name: ClassVar[str]
    consequence: ClassVar[Consequence]
    only_if_claimed: ClassVar[bool] = False
    """For promises that the connector contract does not ask for."""
    needs_race_detector: ClassVar[bool] = False
    """On hardware the same fault shows as wrong bytes, under another rule."""

    def __init__(self, ledger: Ledger, violations: list[Violation]) -> None:
        self.ledger = ledger
        self.exercised = False
        self._violations = violations
        self._reported: Violation | None = None

    @classmethod
    def statement(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    def fail(
        self,
        message: str,
        site: Site | None,
        evidence: str = "",
        consequence: Consequence | None = None,
        latent: bool = False,
        detail: str = "",
    ) -> None:
        self.exercised = True
        nowhere = self.ledger.subject.name
        # What follows a first breach is mostly its echo, and only of use if it adds the place.
        if self._reported:
            if self._reported.where != nowhere or site is None:
                return
            self._violations.remove(self._reported)
        where = site.where if site else nowhere
        consequence = consequence or self.consequence
        self._reported = Violation(self.name, consequence, where, message, evidence, latent, detail)
        self._violations.append(self._reported)

    def fail_on_contents(self, message: str, writer: Operation | None) -> None:
        """For wrong bytes, which point at whatever wrote them last."""
        if writer:
            self.fail(message, writer.site, f"written by {writer}")
        else:
            self.fail(message, None)
