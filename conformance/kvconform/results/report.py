"""`report.json`. docs/reference/reports.md describes the fields, which are never removed."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    Field,
    computed_field,
    field_serializer,
    field_validator,
    model_validator,
)

from kvconform.cases.known_causes import KnownCause
from kvconform.cases.signature import Signature, kind_of
from kvconform.core.errors import UsageError
from kvconform.core.validation import FormatOne, validate_json
from kvconform.coverage.situations import SITUATIONS
from kvconform.results.comparison import Comparison
from kvconform.results.coverage import FileCoverage
from kvconform.results.standing import Standing
from kvconform.rules import RULES
from kvconform.rules.checker import WARNINGS, Consequence

Verdict = Literal["pass", "fail", "inconclusive"]
RuleState = Literal["held", "broken", "not exercised"]
Suspect = Literal["connector", "engine", "unknown"]
NOT_EXERCISED: RuleState = "not exercised"
_TELLS_MORE = (NOT_EXERCISED, "held", "broken")
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


_MOST_LOGGED_ERRORS = 10


class Line(BaseModel):
    """A line of the subject that had a part in a failure."""

    role: str
    site: str
    """`path:line`."""
    functions: list[str]
    """Its own, and then its callers."""


class Cause(BaseModel):
    """The known cause that a finding matches."""

    title: str
    consequence: str
    fixed_in: str | None = None
    upstream: str | None = None
    workaround: str | None = None
    workaround_cost: str | None = None

    @classmethod
    def of(cls, known: KnownCause) -> "Cause":
        return cls(**known.model_dump(include={*cls.model_fields}), fixed_in=known.fixed_in)


class Finding(BaseModel):
    rule: str
    consequence: Consequence
    warning: bool
    where: str
    message: str
    evidence: str
    subject: str
    case: Annotated[str, Field(pattern=r"^cases/[\w-]+\.yaml$")]
    trace: Annotated[str, Field(pattern=r"^traces/[\w-]+\.json$")] | None = None
    scaled_case: Annotated[str, Field(pattern=r"^cases/scaled/[\w-]+\.yaml$")] | None = None
    departures: dict[str, Any] | None = None
    title: str | None = None
    actions: int
    setup: dict[str, Any]
    steps: list[str]
    origin: Literal["search", "case"]
    found_after_s: float
    known: bool
    replay: str
    detail: str = ""
    latent: bool = False
    needs: list[str] = Field(default_factory=list)
    features: list[str] = Field(default_factory=list)
    pressure: list[str] = Field(default_factory=list)
    workload: list[str] | None = None
    """None in a report from before this field."""
    lines: list[Line] = Field(default_factory=list)
    logged_errors: list[str] = Field(default_factory=list)
    reduced: bool = True
    suspect: Suspect | None = None
    suspect_reason: str | None = None
    """Set if the suspect does not come from a replay on the reference connector."""
    rate: str | None = None
    baselined: bool = False
    preexisting: bool = False
    new: bool = False
    link: str | None = None
    cause: Cause | None = None
    serve_line: str | None = None
    others: list["Finding"] = Field(default_factory=list)
    """Further findings of the same cause. Only `by_cause` fills it."""

    @property
    def fails(self) -> bool:
        return not (self.warning or self.baselined)

    @property
    def standing(self) -> Standing:
        if self.warning:
            return "old warning" if self.preexisting else "warning" if self.is_minor else "engine"
        return "fails" if self.fails else "base" if self.preexisting else "baseline"

    @property
    def is_known(self) -> bool:
        """Whether it is an old failure. With a base, one that only looks like a known bug is
        new."""
        looks_known = bool(self.cause or self.known) and not self.new
        return self.baselined or self.preexisting or looks_known

    @property
    def is_corruption(self) -> bool:
        return self.consequence == "corruption"

    @property
    def is_minor(self) -> bool:
        return self.consequence in WARNINGS or self.latent

    @property
    def label(self) -> str:
        return "WARN" if self.warning else "KNOWN" if self.baselined else "FAIL"

    @property
    def issue(self) -> str:
        return f"issues/{Path(self.case).stem}.md"

    @property
    def files(self) -> list[str]:
        return [name for name in (self.case, self.trace, self.scaled_case) if name]

    @property
    def signature(self) -> Signature:
        place = self.rule, self.where, self.detail
        return Signature(
            place=place,
            needs=frozenset(self.needs),
            features=frozenset(self.features),
            pressure=frozenset(self.pressure),
            workload=frozenset(self.workload or ()),
        )

    @property
    def rank(self) -> tuple[bool, bool, int]:
        return not self.fails, self.warning, get_args(Consequence).index(self.consequence)

    def _is_beside(self, other: "Finding") -> bool:
        mine, theirs = ((f.subject, f.label, f.preexisting, f.rule, f.where) for f in (self, other))
        return mine == theirs

    def makes_needless(self, other: "Finding") -> bool:
        """Whether `other` adds nothing. Each failing case is kept, but only one case of a
        warning."""
        if not self._is_beside(other) or self.detail != other.detail:
            return False
        if self.case == other.case:
            return True
        if other.warning and other.is_minor:
            return self.signature.outline.subsumes(other.signature)
        if other.origin == "case":
            return not other.fails and self.message == other.message
        return self.signature.explains(other.signature)

    def seems_to_cause(self, other: "Finding") -> bool:
        """Whether `other` is in the same place, and needs at least the same faults and features.
        One missing wait races with several kernels, so a corruption's detail does not count."""
        if not self._is_beside(other) or self.cause != other.cause:
            return False
        if self.consequence == "crash" and kind_of(self.detail) != self.detail:
            return self.detail == other.detail  # one statement raises one error
        is_alike = self.is_corruption or kind_of(self.detail) == kind_of(other.detail)
        return is_alike and {*self.needs, *self.features} <= {*other.needs, *other.features}


def by_cause(findings: Iterable[Finding]) -> list[Finding]:
    """The simplest finding of each cause, with the rest as its `others`; the worst cause first."""
    heads: list[Finding] = []
    for finding in sorted(findings, key=lambda f: (len(f.needs + f.features), f.actions, f.origin)):
        if head := next((head for head in heads if head.seems_to_cause(finding)), None):
            head.others.append(finding)
        else:
            heads.append(finding.model_copy(update={"others": []}))
    return sorted(heads, key=lambda finding: finding.rank)


class CaseResult(BaseModel):
    file: str
    verdict: Verdict | Literal["skipped"]
    reason: str = ""
    baselined: bool = False
    fails_on_base: list[str] = Field(default_factory=list)
    """If it passes: the rules that it breaks on the base."""


class Gap(BaseModel, frozen=True):
    """Something that the run did not check."""

    reason: str
    excuse: Literal["left out", "unseen"] | None = None
    """Why the run may pass all the same: the settings or the subject rule that check out, or it is
    in one of the device's documented blind spots. A gap with no excuse makes it inconclusive."""


def left_out(*reasons: str) -> list[Gap]:
    return [Gap(reason=reason, excuse="left out") for reason in reasons]


def unseen(*reasons: str) -> list[Gap]:
    return [Gap(reason=reason, excuse="unseen") for reason in reasons]


def unexcused(*reasons: str) -> list[Gap]:
    return [Gap(reason=reason) for reason in reasons]


class Stats(BaseModel):
    examples: int = 0
    steps: int = 0
    loads: int = 0
    stores: int = 0
    preemptions: int = 0
    lifted_holds: int = 0
    real_worker_steps: int = 0
    search_cpu_s: float = 0.0
    reducing_s: float = 0.0


class Report(BaseModel):
    format: FormatOne = 1
    subject: str = ""
    loaded: list[str] = Field(default_factory=list)
    vllm: str | None = None
    device: str = ""
    device_details: dict[str, str] = Field(default_factory=dict)
    seed: int = 0
    shards: list[tuple[int, int]] = Field(default_factory=list)
    suites: list[str] = Field(default_factory=list)
    against: str | None = None
    findings: list[Finding] = Field(default_factory=list)
    """One by one here, and `by_cause` in the file."""
    violations: Counter[str] = Field(default_factory=Counter)
    suppressed: Counter[str] = Field(default_factory=Counter)
    exemptions: Counter[str] = Field(default_factory=Counter)
    logged_errors: list[str] = Field(default_factory=list)
    not_checked: list[Gap] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    """Remarks that have no bearing on the verdict. In the file, what was left out follows them."""
    may_apply: list[Cause] = Field(default_factory=list)
    """Known bugs whose features the deployment has, but that did not show."""
    comparison: Comparison = Field(default_factory=Comparison)
    fixed: list[str] = Field(default_factory=list)
    changed: list[str] = Field(default_factory=list)
    cases: list[CaseResult] = Field(default_factory=list)
    stats: Stats = Field(default_factory=Stats)
    coverage: dict[str, FileCoverage] = Field(default_factory=dict)
    reach: dict[str, int] = Field(default=dict.fromkeys(SITUATIONS, 0))
    rules: dict[str, RuleState] = Field(default=dict.fromkeys(RULES, NOT_EXERCISED))

    @field_serializer("findings")
    def _grouped(self, findings: list[Finding]) -> list[Finding]:
        return by_cause(findings)

    @field_validator("findings")
    @classmethod
    def _one_by_one(cls, heads: list[Finding]) -> list[Finding]:
        return [f.model_copy(update={"others": []}) for head in heads for f in (head, *head.others)]

    @field_serializer("notes")
    def _with_what_was_left_out(self, notes: list[str]) -> list[str]:
        return notes + self.reasons("left out")

    @model_validator(mode="wrap")
    @classmethod
    def _from_the_file(cls, data: Any, validate: Callable[[Any], "Report"]) -> "Report":
        """Rebuilds `not_checked` for an older file, which has only the lists derived from it."""
        report = validate(data)
        if isinstance(data, dict):
            report.add_gaps(unexcused(*data.get("inconclusive", ())))
            report.add_gaps(unseen(*data.get("unseen", ())))
            report.notes = [note for note in report.notes if note not in report.reasons("left out")]
        return report

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        self.not_checked = list(dict.fromkeys([*self.not_checked, *gaps]))

    def mark_inconclusive(self, reason: str) -> None:
        self.add_gaps(unexcused(reason))

    def reasons(self, excuse: str | None) -> list[str]:
        return [gap.reason for gap in self.not_checked if gap.excuse == excuse]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def inconclusive(self) -> list[str]:
        return self.reasons(None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unseen(self) -> list[str]:
        return self.reasons("unseen")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worse_than_base(self) -> list[str]:
        idle = [rule for rule, state in self.rules.items() if state == NOT_EXERCISED]
        return self.comparison.regressions(idle)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if any(finding.fails for finding in self.findings) or self.worse_than_base:
            return "fail"
        return "inconclusive" if self.inconclusive else "pass"

    @property
    def title(self) -> str:
        if len(subjects := dict.fromkeys(finding.subject for finding in self.findings)) > 1:
            return "; ".join(subjects)
        return ", ".join(
            filter(None, (self.subject, self.vllm and f"vLLM {self.vllm}", self.device))
        )

    def absorb(self, part: "Report") -> None:
        """Add what another part of the same run has found."""
        if part.subject:
            self.subject, self.vllm, self.against = part.subject, part.vllm, part.against
            self.device, self.seed = part.device, part.seed
        for name in (
            "loaded",
            "suites",
            "not_checked",
            "notes",
            "fixed",
            "changed",
            "logged_errors",
        ):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(part, name))))
        del self.logged_errors[_MOST_LOGGED_ERRORS:]
        for name in ("violations", "suppressed", "exemptions"):
            getattr(self, name).update(getattr(part, name))
        self.shards = sorted({*self.shards, *part.shards})
        self.device_details |= part.device_details
        for finding in part.findings:
            if not any(other.makes_needless(finding) for other in self.findings):
                self.findings = [f for f in self.findings if not finding.makes_needless(f)]
                self.findings.append(finding)
        shown = [finding.cause for finding in self.findings]
        self.may_apply += [cause for cause in part.may_apply if cause not in self.may_apply]
        self.may_apply = [cause for cause in self.may_apply if cause not in shown]
        self.cases += part.cases
        self.comparison += part.comparison
        for path, file in part.coverage.items():
            self.coverage[path] = file.with_that_of(self.coverage.get(path, file))
        for name, value in part.stats:
            setattr(self.stats, name, round(getattr(self.stats, name) + value, 3))
        for situation, examples in part.reach.items():
            self.reach[situation] = self.reach.get(situation, 0) + examples
        for rule, state in part.rules.items():
            self.rules[rule] = max(state, self.rules.get(rule, state), key=_TELLS_MORE.index)

    def require_some_work(self) -> None:
        ran = self.stats.examples or any(case.verdict != "skipped" for case in self.cases)
        if not ran and not self.inconclusive:
            self.mark_inconclusive("nothing was run")

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            return validate_json(cls, path.read_bytes(), str(path))
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None
