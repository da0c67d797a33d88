"""`report.json`. docs/running.md describes each field; a released field is never removed."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, computed_field

from kvconform.errors import UsageError
from kvconform.reach import SITUATIONS
from kvconform.rules import RULES
from kvconform.rules.checker import Consequence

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
    case: str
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


class CaseResult(BaseModel):
    file: str
    verdict: Verdict | Literal["skipped"]
    reason: str = ""


class Stats(BaseModel):
    examples: int = 0
    steps: int = 0
    loads: int = 0
    stores: int = 0
    preemptions: int = 0
    search_cpu_s: float = 0.0


class Report(BaseModel):
    format: Literal[1] = 1
    subject: str = ""
    loaded: list[str] = Field(default_factory=list)
    vllm: str | None = None
    device: str = ""
    device_details: dict[str, str] = Field(default_factory=dict)
    seed: int = 0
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

    def absorb(self, part: "Report") -> None:
        """Add what another part of the same run has found."""
        if part.subject:
            self.subject, self.vllm = part.subject, part.vllm
        self.loaded = part.loaded or self.loaded
        self.fixed += [case for case in part.fixed if case not in self.fixed]
        self.device, self.seed = part.device, part.seed
        self.device_details |= part.device_details
        cases = {finding.case for finding in self.findings}
        self.findings += [finding for finding in part.findings if finding.case not in cases]
        self.inconclusive += [r for r in part.inconclusive if r not in self.inconclusive]
        self.notes += [note for note in part.notes if note not in self.notes]
        self.cases += part.cases
        for name, value in part.stats:
            setattr(self.stats, name, round(getattr(self.stats, name) + value, 3))
        for situation, examples in part.reach.items():
            self.reach[situation] += examples
        for rule, state in part.rules.items():
            if state != _NOT_EXERCISED and self.rules[rule] != "broken":
                self.rules[rule] = state

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise UsageError(f"{path}: not a report of format 1") from None

    def write(self, folder: Path) -> Path:
        path = folder / "report.json"
        path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        return path
