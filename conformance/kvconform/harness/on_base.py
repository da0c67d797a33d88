"""How a case goes on the code before the change."""

from collections.abc import Callable

from pydantic import BaseModel

from kvconform.cases.format import Case
from kvconform.cases.signature import same_across_versions
from kvconform.rules.checker import Violation
from kvconform.rules.comparison import Measures


class OnBase(BaseModel):
    started: bool = False
    violations: list[Violation] = []
    measures: Measures | None = None
    """None unless it ran all the case's actions and broke no rule but for warnings."""
    exercised: set[str] = set()
    may_vary: bool = False

    @property
    def errors(self) -> list[Violation]:
        return [violation for violation in self.violations if not violation.is_warning]

    def fails_like(self, violation: Violation) -> bool:
        return any(same_across_versions(violation.place, other.place) for other in self.violations)


AskBase = Callable[[Case, Violation | None], OnBase]
"""If the case depends on real time, the base is given several tries to show that violation."""
