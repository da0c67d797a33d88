"""Runs a case. The machines, the fuzzer, the reducer and fixtures all come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from kvconform.cases.actions import Action
from kvconform.cases.format import Case
from kvconform.cases.signature import without
from kvconform.harness.example import Example
from kvconform.harness.on_base import AskBase
from kvconform.harness.outcome import Outcome
from kvconform.harness.salts import Salts
from kvconform.harness.tier_capacity import measured_blocks
from kvconform.protocols import Bench, Device, Subject, WorkerKind
from kvconform.rules import RULES
from kvconform.rules.checker import Checker

_SMALLER_TIER = (
    "in some set-ups the host tier holds less than its size says, so the rules went by what it "
    "was measured to hold"
)


class Journal(Protocol):
    """Told of each thing before it happens, so that it is known if the process dies of it."""

    def begin(self, case: Case) -> None: ...
    def action(self, action: Action) -> None: ...
    def alive(self) -> None: ...

    def forget(self) -> None:
        """From now on, a death is no case's doing."""


@dataclass(frozen=True)
class Interpreter:
    subject: Subject
    device: Device
    journal: Journal
    overlooked_rules: frozenset[str] = frozenset()
    salts: Salts = field(default_factory=Salts)
    watch: Callable[[Example], None] | None = None
    """Given each example before its subject starts, to listen to its trace after the rules."""
    worker: WorkerKind = "real"
    base: AskBase | None = None
    guard: Callable[[Bench], None] | None = None
    """Given each example's bench, to keep it from destroying a store that is not the run's."""
    stall_speed: int = 1
    tier_blocks: int | None = None
    """The host tier's measured capacity, in place of the set-up's `host_blocks`."""

    def start(self, case: Case) -> Example:
        return Example(self, case)

    def start_empty(
        self,
        suite: str,
        setup: dict[str, Any],
        schedule: Sequence[int],
        audit_limit: int | None = None,
    ) -> Example:
        salt = self.salts.draw() if self.subject.keeps_state else None
        fields: dict[str, Any] = {"setup": setup, "schedule": tuple(schedule), "prompt_salt": salt}
        return self.start(
            Case.model_construct(
                format=1, suite=suite, actions=(), audit_limit=audit_limit, **fields
            )
        )

    def run_once(self, case: Case, audit: bool = True) -> Outcome:
        example = self.start(case)
        for action in case.actions:
            example.apply(action)
        return example.finish(audit)

    def run(self, case: Case, audit: bool = True) -> Outcome:
        return self.settled(self.run_once(case, audit), case, audit)

    def settled(self, outcome: Outcome, case: Case, audit: bool = True) -> Outcome:
        """The outcome that counts, which may take another run of the case."""
        if self._met_an_earlier_process(outcome):
            outcome = self.run_once(case, audit)
        broken = [RULES.get(violation.rule, Checker) for violation in outcome.violations]
        for conditions in filter(None, (rule.excusing_conditions for rule in broken)):
            plainer = without(outcome.case, conditions)
            if plainer and plainer != outcome.case and (other := self.run(plainer, audit)).failed:
                return other
        setup = outcome.filled_tier
        if setup and (blocks := measured_blocks(self, setup)) < setup.host_blocks:
            outcome = replace(self, tier_blocks=blocks).run_once(case, audit)
            outcome.left_out.add(_SMALLER_TIER)
        return outcome

    def _met_an_earlier_process(self, outcome: Outcome) -> bool:
        """What an earlier process stored, perhaps with a bug that is now fixed, must not count."""
        if self.salts.are_random or not outcome.met_earlier_state:
            return False
        self.salts.are_random = True
        return True
