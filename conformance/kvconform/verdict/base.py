"""`--against`: the code before the change, in a child of its own."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvconform.cases.format import Case
from kvconform.cases.signature import are_alike
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.validation import expanded, is_version
from kvconform.process.subject_process import SubjectProcess
from kvconform.process.supervisor import ChildLost, Supervisor
from kvconform.results.messages import OnBase, SubjectInfo
from kvconform.rules.checker import Violation

if TYPE_CHECKING:  # it imports torch, which only the child needs
    from kvconform.harness.interpreter import Interpreter

_TRIES_IN_REAL_TIME = 3


def how_it_fails(interpreter: Interpreter, case: dict[str, Any]) -> list[dict[str, Any]]:
    """Runs in the base's child."""
    violations: list[Violation] = []
    for _ in range(_TRIES_IN_REAL_TIME):
        outcome = interpreter.run(Case.model_validate(case))
        violations += outcome.violations
        if outcome.failed or not outcome.may_vary:
            break
    return [vars(violation) for violation in violations]


def starts_with(interpreter: Interpreter, case: dict[str, Any]) -> bool:
    """Runs in the base's child."""
    example = interpreter.start(Case.model_validate(case))
    example.abandon()
    return example.driver is not None


class Base:
    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        assert settings.against
        self._name = name = settings.against
        folder, self._checkout = expanded(name).resolve(), None
        if is_version(name) or (folder / "vllm" / "__init__.py").is_file():
            if settings.family == "reference":
                raise UsageError(f"--against {name}: the reference does not depend on vLLM")
            settings = settings.model_copy(update={"vllm": name})
        elif folder.is_dir():
            self._checkout = folder
        else:
            raise UsageError(f"--against: {name} is neither a version nor a folder")
        self._process = SubjectProcess(settings, supervisor, role="base", checkout=self._checkout)

    @cached_property
    def _subject(self) -> SubjectInfo:
        try:
            return self._process.info
        except UsageError as error:
            raise UsageError(f"--against {self._name}: {error}") from None

    @property
    def import_roots(self) -> list[str]:
        return self._subject.import_roots

    def check(self, changed: SubjectInfo) -> list[str]:
        """Compared with itself, any code would pass. Returns notes."""
        base, checkout = self._subject, self._checkout
        if checkout and not any(
            Path(file).is_relative_to(checkout) and file not in changed.files for file in base.files
        ):
            found = ", ".join(base.files) or "vLLM itself"
            raise UsageError(
                f"--against {self._name}: it holds neither a vllm package nor another copy of the "
                f"connector, at its top or in src/; the connector came from {found}"
            )
        if base.out_of_reach:
            return [f"the base cannot be run, so all counts as new: {base.out_of_reach}"]
        if not checkout and base.import_roots == changed.import_roots:
            return ["the base is the very code that is tested, so nothing can be new"]
        return []

    def _starts_with(self, case: dict[str, Any]) -> bool:
        try:
            messages = list(self._process.ask(call=(f"{__name__}:starts_with", case)))
        except ChildLost:
            return False
        return any(message.returned for message in messages)

    def answer(self, case: dict[str, Any], violation: Violation | None) -> OnBase:
        if violation is None:
            return "passes" if self._starts_with(case) else "alike"
        try:
            messages = list(self._process.ask(call=(f"{__name__}:how_it_fails", case)))
            theirs = [Violation(**fields) for m in messages for fields in m.returned or ()]
        except ChildLost as lost:
            theirs = [lost.found.violation] if lost.found else []
        if any(are_alike(violation.place, other.place) for other in theirs):
            return "alike"
        return "passes" if all(other.is_warning for other in theirs) else "other"
