"""`--against`: the code before the change, in a child of its own."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvconform.cases.format import Case
from kvconform.cases.signature import feature_of
from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.core.validation import expanded, is_version
from kvconform.harness.on_base import OnBase
from kvconform.process.subject_process import SubjectProcess
from kvconform.process.supervisor import ChildLost, Supervisor
from kvconform.results.comparison import EVERYTHING
from kvconform.results.messages import Call, HarnessError, Prove, SubjectInfo, returned_in
from kvconform.results.report import Report, left_out
from kvconform.rules.checker import Violation

if TYPE_CHECKING:  # it imports torch, which only the child needs
    from kvconform.harness.interpreter import Interpreter

_TRIES_IN_REAL_TIME = 3


def run_on_base(interpreter: Interpreter, question: list[Any]) -> dict[str, Any]:
    """Runs in the base's child."""
    case, sought = Case.model_validate(question[0]), question[1] and Violation(**question[1])
    for _ in range(_TRIES_IN_REAL_TIME if sought else 1):
        outcome = interpreter.run(case)
        is_whole = len(outcome.case.actions) == len(case.actions)
        answer = OnBase(
            started=outcome.has_started,
            violations=outcome.violations,
            measures=outcome.measures if is_whole else None,
            exercised=outcome.exercised,
            may_vary=outcome.may_vary,
        )
        if not outcome.may_vary or (sought and answer.fails_like(sought)):
            break
    return answer.model_dump(mode="json")


def _features_of(subject: SubjectInfo) -> set[str]:
    """What it can be tested with, by the names in `leave_out`."""
    names = {feature_of(capability) for capability in subject.capabilities}
    names.update(key for key, values in subject.options.items() if len(values) > 1)
    return names.union({"queue"}.intersection(subject.suites)) - subject.space.left_out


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
        self.problems: list[str] = []
        """Why some question was not answered."""

    @cached_property
    def _subject(self) -> SubjectInfo:
        try:
            return self._process.info
        except UsageError as error:
            raise UsageError(f"--against {self._name}: {error}") from None

    @property
    def import_roots(self) -> list[str]:
        return self._subject.import_roots

    def check(self, changed: SubjectInfo) -> Report:
        """Compares the two subjects' features, and refuses a base that is the subject itself."""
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
            reason = f"the base cannot be run, so every failure counts as new: {base.out_of_reach}"
            return Report(not_checked=left_out(reason))
        report = Report()
        if not checkout and base.import_roots == changed.import_roots:
            report.notes.append(
                "the base is the same code as the subject, so no finding can be new"
            )
        missing = set() if changed.out_of_reach else _features_of(base) - _features_of(changed)
        # A renamed name is no regression, and makes the run only inconclusive.
        missing -= {loss.feature for loss in changed.losses}
        if broken := {loss.feature for loss in changed.losses if not loss.is_a_missing_name}:
            missing.update(feature or EVERYTHING for feature in broken - self._lost_features)
        report.comparison.only_on_base = sorted(missing)
        return report

    @cached_property
    def _lost_features(self) -> set[str | None]:
        list(self._process.ask(Prove(suites=tuple(self._subject.suites))))
        return {loss.feature for loss in self._process.info.losses}

    def answer(self, case: dict[str, Any], violation: Violation | None) -> OnBase:
        question = case, violation and vars(violation)
        try:
            messages = list(
                self._process.ask(Call(function=f"{__name__}:run_on_base", argument=question))
            )
        except ChildLost as lost:
            if not lost.found:
                self.problems.append(f"the base was lost: {lost}")
            return OnBase(violations=[lost.found.violation] if lost.found else [])
        if isinstance(error := messages[-1], HarnessError):
            self.problems.append(f"an error in the harness, on the base:\n{error.text}")
        return OnBase(**returned_in(messages) or {})
