"""What the supervisor and its child say to each other, as JSON."""

from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel, Field

from kvconform.cases.signature import Signature
from kvconform.config.plugins import SubjectChoice
from kvconform.core.losses import Loss
from kvconform.core.space import Space
from kvconform.core.validation import FormatOne
from kvconform.protocols import WorkerKind
from kvconform.results.comparison import Comparison
from kvconform.results.coverage import FileCoverage
from kvconform.results.report import Line, Suspect
from kvconform.results.timeline import Timeline
from kvconform.rules.checker import Place, Violation
from kvconform.trace import Role

BY_THE_BASE, BY_THE_ENGINE = "the base", "the engine"
Standing = Literal["fails", "warning", "old warning", "engine", "base", "baseline"]
"""An old warning is one that the base has too."""


class Known(BaseModel):
    """A finding that has been reported, or an entry of the baseline."""

    signature: Signature
    standing: Standing
    entry: str | None = None
    """The case of a baseline's entry."""


class CorpusEntry(BaseModel):
    """A case of the fuzzer's corpus. It is saved in this form."""

    format: FormatOne
    case: dict[str, Any]
    behaviours: list[str]


class Start(BaseModel):
    setup: dict[str, Any]
    schedule: tuple[int, ...]


class Command(BaseModel, extra="forbid"):
    """A machine's answer to a `View`. With no field, it finishes the example."""

    action: tuple[str, dict[str, Any]] | None = None
    call: tuple[str, list[Any]] | None = None
    abandon: bool = False
    """End it without the drain and the audit."""


class View(BaseModel):
    """The running example, as a machine sees it between two actions."""

    idle: bool = False
    """Nothing is held back, and the subject has no work left."""
    live: list[str] = Field(default_factory=list)
    """The requests that have not finished, or a queue's jobs that are not yet reported."""
    loading: list[str] = Field(default_factory=list)
    """Those whose asynchronous load is not yet reported."""
    sessions: list[str] = Field(default_factory=list)
    """The streaming sessions that wait for input."""
    held: list[Role] = Field(default_factory=list)
    stats: Counter[str] = Field(default_factory=Counter)
    """So far: `steps`, `loads`, `stores` and `preemptions`."""
    actions: list[str] = Field(default_factory=list)
    """Those that are of use with this subject and set-up."""
    roles: list[Role] = Field(default_factory=list)
    """Those that can be held."""
    returned: Any = None
    """By the last call."""
    raised: str | None = None


class Search(BaseModel):
    """One turn of the fuzzer, or one example of a machine. Only the first looks at `seed` and
    `kept`."""

    campaign: str
    suite: str
    method: str
    seed: int
    seconds: float | None = None
    examples: int | None = None
    seconds_in_all: float | None = None
    examples_in_all: int | None = None
    known: list[Known]
    strict: bool = False
    kept: list[CorpusEntry] = Field(default_factory=list)
    start: Start | None = None
    """Of a machine's example."""
    is_a_test: bool = False
    """Hypothesis then shrinks a failure, so the same one comes many times over."""


class Replay(BaseModel):
    case: dict[str, Any]
    reduce: bool = False
    debug: bool = False
    is_an_entry: bool = False
    """Of the baseline. Only then is it worth a run for each condition of the workload."""
    known_warnings: list[Known] = Field(default_factory=list)
    """These are only counted."""


class Job(BaseModel):
    """Load a subject, and then replay, search, call or prove if asked to."""

    subject: SubjectChoice
    run: str = ""
    """Coverage adds up over the jobs of one run."""
    replay: Replay | None = None
    search: Search | None = None
    call: tuple[str, Any] | None = None
    """A `module:function` of kvconform's own, to be given the interpreter and this argument."""
    prove: tuple[str, ...] = ()
    """Suites whose round trips are to run, as before a search. Returns the features that passed."""
    probe: bool = True
    base_roots: tuple[str, ...] = ()
    """The `import_roots` of the base, if there is one."""
    worker: WorkerKind = "real"


class SubjectInfo(BaseModel):
    name: str
    loaded: list[str]
    vllm_version: str | None
    suites: list[str]
    capabilities: list[str]
    options: dict[str, list[Any]]
    space: Space
    keeps_state: bool
    claims: list[str]
    checks: list[str]
    answers_for_engine: bool
    notes: list[str]
    problems: list[str] = []
    unmodelled: list[str] = []
    losses: list[Loss] = []
    other_block_sizes: list[int] = []
    """Those to try on a fresh server, since this one keeps the first page size that it saw."""
    refused: list[dict[str, Any]] = []
    """A case for each set-up that probing found it to refuse."""
    corrupting: list[dict[str, Any]] = []
    """The cases in which probing saw wrong data."""
    out_of_reach: str | None
    logged_errors: list[str]
    files: list[str]
    """Those of its `modules`."""
    round_trip: dict[str, Any]
    """A case in which it should store and hit."""
    import_roots: list[str]
    device: dict[str, str]
    engine_details: dict[str, str] = {}
    detects_races: bool


class Scaled(BaseModel):
    case: dict[str, Any]
    departures: dict[str, Any]
    """From vLLM's defaults and sizes: those without which the case passed."""


class Found(BaseModel):
    violation: Violation
    case: dict[str, Any]
    signature: Signature
    """With only the conditions that it needs."""
    timeline: Timeline | None = None
    lines: list[Line] = Field(default_factory=list)
    logged_errors: list[str] = Field(default_factory=list)
    is_reduced: bool = True
    is_preexisting: bool = False
    suspect: Suspect | None = None
    rate: str | None = None
    scaled: Scaled | None = None


class ForcedRace(BaseModel):
    rule: str = ""
    unknown_because: str = ""
    """In place of `rule`, if the simulator cannot tell whether the case has a race."""
    cases: list[dict[str, Any]] = Field(default_factory=list)
    """The case with each hold under which the race gives wrong bytes."""


class Tally(BaseModel):
    """What has run since the last one was sent."""

    stats: Counter[str] = Field(default_factory=Counter)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    triage_seconds: float = 0.0
    exercised: set[str] = Field(default_factory=set)
    violations: Counter[str] = Field(default_factory=Counter)
    failing: set[Place] = Field(default_factory=set)
    """Where the violations were that nothing suppresses."""
    suppressed: Counter[str] = Field(default_factory=Counter)
    exemptions: Counter[str] = Field(default_factory=Counter)
    logged_errors: Counter[str] = Field(default_factory=Counter)
    refusals: Counter[str] = Field(default_factory=Counter)
    inconclusive: set[str] = Field(default_factory=set)
    unapplied: list[str] = Field(default_factory=list)
    reached: Counter[str] = Field(default_factory=Counter)
    notes: set[str] = Field(default_factory=set)
    left_out: set[str] = Field(default_factory=set)
    unseen: set[str] = Field(default_factory=set)
    comparison: Comparison = Field(default_factory=Comparison)

    def add(self, other: "Tally") -> None:
        for name, mine in self:
            theirs = getattr(other, name)
            setattr(self, name, mine | theirs if isinstance(mine, set) else mine + theirs)


class Message(BaseModel):
    subject: SubjectInfo | None = None
    tally: Tally | None = None
    reducing: Found | None = None
    """A finding that is being reduced, in case the run is stopped before `found` follows."""
    found: Found | None = None
    for_the_base: tuple[dict[str, Any], Violation | None] | None = None
    """The arguments of `AskBase`. The child waits for the answer."""
    view: View | None = None
    """The child waits for a `Command`."""
    kept: CorpusEntry | None = None
    coverage: dict[str, FileCoverage] = {}
    returned: Any = None
    usage_error: str | None = None
    harness_error: str | None = None
    done: bool = False
