"""What one run of a case came to."""

from collections import Counter
from dataclasses import dataclass, field

from kvconform import trace
from kvconform.cases.format import Case
from kvconform.core.setups import EngineSetup
from kvconform.rules.checker import Violation
from kvconform.rules.comparison import Measures


@dataclass
class Outcome:
    case: Case
    """What ran: up to the action that decided it, without those that were skipped."""
    violations: list[Violation] = field(default_factory=list)
    refusal: str | None = None
    """Why the subject could not start with this set-up."""
    inconclusive: str | None = None
    """Why the harness could not follow the subject."""
    misfit: str | None = None
    """The same, if that was because the adapter and this vLLM do not fit together."""
    is_a_harness_error: bool = False
    unapplied: list[str] = field(default_factory=list)
    before_audit: list[Violation] = field(default_factory=list)
    stats: Counter[str] = field(default_factory=Counter)
    exercised: set[str] = field(default_factory=set)
    exemptions: set[str] = field(default_factory=set)
    logged_errors: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    behaviours: set[str] = field(default_factory=set)
    is_novel: bool = False
    """Whether the fuzzer keeps it for its behaviours."""
    unseen: set[str] = field(default_factory=set)
    threads_left: set[str] = field(default_factory=set)
    has_started: bool = False
    has_stalled: bool = False
    may_vary: bool = False
    """Whether real time had a part in it."""
    worker: trace.WorkerChosen | None = None
    """None unless vLLM's engine ran."""
    met_earlier_state: bool = False
    """Whether the subject's store held one of its prompts from the start."""
    measures: Measures | None = None
    filled_tier: EngineSetup | None = None
    """The set-up, if a violation may come of a tier that is smaller than the set-up says."""
    left_out: set[str] = field(default_factory=set)

    @property
    def failed(self) -> bool:
        return not all(violation.is_warning for violation in self.violations)

    @property
    def has_wrong_data(self) -> bool:
        return any(violation.consequence == "corruption" for violation in self.violations)
