"""`report.json`. docs/running.md describes each field; a released field is never removed."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, computed_field

from kvconform.errors import UsageError
from kvconform.reach import SITUATIONS
from kvconform.rules import RULES
from kvconform.rules.checker import MILD, Consequence
from kvconform.signature import Signature
from kvconform.validation import FormatOne, validate_json

Verdict = Literal["pass", "fail", "inconclusive"]
RuleState = Literal["held", "broken", "not exercised"]
Suspect = Literal["connector", "engine", "unknown"]
_NOT_EXERCISED: RuleState = "not exercised"
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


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
    title: str | None = None
    actions: int
    setup: dict[str, Any]
    steps: list[str]
    origin: Literal["search", "case"]
    found_after_s: float
    known: bool
    replay: str
    detail: str = ""
    needs: list[str] = Field(default_factory=list)
    features: list[str] = Field(default_factory=list)
    suspect: Suspect | None = None
    rate: str | None = None
    baselined: bool = False
    link: str | None = None

    @property
    def fails(self) -> bool:
        return not (self.warning or self.baselined)

    @property
    def label(self) -> str:
        return "WARN" if self.warning else "KNOWN" if self.baselined else "FAIL"

    @property
    def files(self) -> list[str]:
        return [self.case, self.trace] if self.trace else [self.case]

    @property
    def signature(self) -> Signature:
        place = self.rule, self.where, self.detail
        return Signature(
            place=place, needs=frozenset(self.needs), features=frozenset(self.features)
        )

    def makes_needless(self, other: "Finding") -> bool:
        """A case that fails is always named, but one warning or known failure may suit them all."""
        if (self.subject, self.rule, self.where) != (other.subject, other.rule, other.where):
            return False
        if other.origin == "case":
            return self.case == other.case or (not other.fails and self.message == other.message)
        is_same_waste = other.consequence in MILD and self.detail == other.detail
        is_as_grave = self.fails or not other.fails
        return is_as_grave and (is_same_waste or self.signature.explains(other.signature))


class CaseResult(BaseModel):
    file: str
    verdict: Verdict | Literal["skipped"]
    reason: str = ""
    baselined: bool = False


class Stats(BaseModel):
    examples: int = 0
    steps: int = 0
    loads: int = 0
    stores: int = 0
    preemptions: int = 0
    lifted_holds: int = 0
    search_cpu_s: float = 0.0


class Report(BaseModel):
    format: FormatOne = 1
    subject: str = ""
    loaded: list[str] = Field(default_factory=list)
    vllm: str | None = None
    device: str = ""
    device_details: dict[str, str] = Field(default_factory=dict)
    seed: int = 0
    shards: list[tuple[int, int]] = Field(default_factory=list)
    findings: list[Finding] = Field(default_factory=list)
    inconclusive: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    fixed: list[str] = Field(default_factory=list)
    cases: list[CaseResult] = Field(default_factory=list)
    stats: Stats = Field(default_factory=Stats)
    reach: dict[str, int] = Field(default=dict.fromkeys(SITUATIONS, 0))
    rules: dict[str, RuleState] = Field(default=dict.fromkeys(RULES, _NOT_EXERCISED))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if any(finding.fails for finding in self.findings):
            return "fail"
        return "inconclusive" if self.inconclusive else "pass"

    @property
    def title(self) -> str:
        return ", ".join(
            filter(None, (self.subject, self.vllm and f"vLLM {self.vllm}", self.device))
        )

    @property
    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: (not finding.fails, finding.warning))

    def absorb(self, part: "Report") -> None:
        """Add what another part of the same run has found."""
        if part.subject:
            self.subject, self.vllm = part.subject, part.vllm
            self.device, self.seed = part.device, part.seed
        self.loaded = part.loaded or self.loaded
        self.fixed += [case for case in part.fixed if case not in self.fixed]
        self.shards = sorted({*self.shards, *part.shards})
        self.device_details |= part.device_details
        for finding in part.findings:
            if not any(other.makes_needless(finding) for other in self.findings):
                self.findings = [f for f in self.findings if not finding.makes_needless(f)]
                self.findings.append(finding)
        self.inconclusive += [r for r in part.inconclusive if r not in self.inconclusive]
        self.notes += [note for note in part.notes if note not in self.notes]
        self.cases += part.cases
        for name, value in part.stats:
            setattr(self.stats, name, round(getattr(self.stats, name) + value, 3))
        for situation, examples in part.reach.items():
            self.reach[situation] = self.reach.get(situation, 0) + examples
        for rule, state in part.rules.items():
            if state != _NOT_EXERCISED and self.rules.get(rule) != "broken":
                self.rules[rule] = state

    def doubt_if_empty(self) -> None:
        ran = self.stats.examples or any(case.verdict != "skipped" for case in self.cases)
        if not ran and not self.inconclusive:
            self.inconclusive.append("nothing was run")

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            return validate_json(cls, path.read_bytes(), str(path))
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None
