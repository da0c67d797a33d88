"""What the supervisor and its child say to each other, as JSON."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel, Field

from kvconform.cases.baseline_entry import Entry
from kvconform.cases.signature import Signature
from kvconform.config.plugins import SubjectChoice
from kvconform.config.serve_lines import ServeLine
from kvconform.core.losses import Loss
from kvconform.core.space import Space
from kvconform.core.validation import FormatOne
from kvconform.coverage.aim import Aim
from kvconform.protocols import WorkerKind
from kvconform.results.comparison import Comparison
from kvconform.results.coverage import FileCoverage
from kvconform.results.report import Line, Suspect
from kvconform.results.standing import Standing
from kvconform.results.timeline import Timeline
from kvconform.rules.checker import Place, Violation
from kvconform.trace import Role

BY_THE_BASE, BY_THE_ENGINE = "the base", "the engine"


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
    events: list[str] = Field(default_factory=list)
    """What has happened to requests during the last action."""
    returned: Any = None
    """By the last call."""
    raised: str | None = None


class Judged(BaseModel):
    """A job whose violations are triaged."""

    known: list[Known] = Field(default_factory=list)
    strict: bool = False
    exits_first: bool = False


class Search(Judged):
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
    kept: list[CorpusEntry] = Field(default_factory=list)
    start: Start | None = None
    """Of a machine's example."""
    is_a_test: bool = False
    """Hypothesis then shrinks a failure, so the same one comes many times over."""


class Replay(Judged):
    case: dict[str, Any]
    reduce: bool = False
    debug: bool = False
    entries: list[Entry] = Field(default_factory=list)
    """Those of the baseline that are pinned to this case. No others suppress what it shows."""


class Call(BaseModel):
    function: str
    """A `module:function` of kvconform's own, to be given the interpreter and the argument."""
    argument: Any = None


class Prove(BaseModel):
    """Run the round trips, as before a search. Returns the features that passed."""

    suites: tuple[str, ...]


class ReadLines(BaseModel):
    """Returns the `Deployment`. No subject is loaded, since the lines have yet to name it."""

    lines: tuple[ServeLine, ...]


Work = Replay | Search | Call | Prove | ReadLines


class Job(BaseModel):
    """Load a subject, and then do the work, if there is any."""

    subject: SubjectChoice
    run: str = ""
    """Coverage adds up over the jobs of one run."""
    work: Work | None = None
    probe: bool = True
    aim: Aim = Aim()
    worker: WorkerKind = "real"


class SubjectInfo(BaseModel):
    name: str
    loaded: list[str]
    vllm_version: str | None
    suites: list[str]
    capabilities: list[str]
    options: dict[str, list[Any]]
    space: Space
    always_on: list[str] = []
    """The features of every example of an engine."""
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
    standing: Standing = "fails"
    entry: Entry | None = None
    """The one that suppresses it."""
    suspect: Suspect | None = None
    """By a replay on the reference connector. Only that test may excuse a failure."""
    engines_order: str | None = None
    """Set if the order of the engine's calls left the connector no way to avoid the failure."""
    rate: str | None = None
    scaled: Scaled | None = None
    serve_line: str | None = None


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

    def count_if_suppressed(self, found: Found) -> None:
        excuses = {"base": BY_THE_BASE, "engine": BY_THE_ENGINE}
        if excuse := found.entry.case if found.entry else excuses.get(found.standing):
            self.suppressed[excuse] += 1

    def add(self, other: "Tally") -> None:
        for name, mine in self:
            theirs = getattr(other, name)
            setattr(self, name, mine | theirs if isinstance(mine, set) else mine + theirs)


class Reducing(BaseModel):
    """A finding that is being reduced, in case the run is stopped before it is `Found`."""

    found: Found


class QuestionForBase(BaseModel):
    """The arguments of `AskBase`. The child waits for the answer."""

    case: dict[str, Any]
    violation: Violation | None = None


class NewCoverage(BaseModel):
    files: dict[str, FileCoverage]


class Returned(BaseModel):
    value: Any = None


class Done(BaseModel):
    """The last message of a job."""


class WrongUsage(Done):
    text: str


class HarnessError(Done):
    text: str


Message = (
    SubjectInfo
    | Tally
    | Reducing
    | Found
    | QuestionForBase
    | View
    | CorpusEntry
    | NewCoverage
    | Returned
    | Done
    | WrongUsage
    | HarnessError
)
_TYPES = {kind.__name__.encode(): kind for kind in get_args(Message)}


def encoded(message: Message) -> bytes:
    return f"{type(message).__name__} {message.model_dump_json(exclude_defaults=True)}".encode()


def decoded(data: bytes) -> Message:
    name, _, body = data.partition(b" ")
    message: Message = _TYPES[name].model_validate_json(body)
    return message


def returned_in(messages: Iterable[Message]) -> Any:
    return next((m.value for m in list(messages) if isinstance(m, Returned)), None)
