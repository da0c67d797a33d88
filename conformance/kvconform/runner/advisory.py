"""Which bundled cases bear on the settings' model or deployment, and in which form."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from kvconform.cases.adaptation import absent_from, adapted
from kvconform.cases.format import Case
from kvconform.cases.known_causes import KnownCause, causes_of_case, conditions_in, known_causes
from kvconform.cases.signature import REMOVABLE, removable_in
from kvconform.config.settings import Settings
from kvconform.core.features import FEATURES
from kvconform.results.messages import SubjectInfo
from kvconform.results.report import Cause, Report


class Advisory:
    def __init__(self, settings: Settings, subject: SubjectInfo) -> None:
        self._subject, self._is_deployed = subject, bool(settings.deployment)
        self._absent = absent_from(subject.space, subject.always_on)
        given = conditions_in(settings.kv_transfer_config)
        self._possible = {*REMOVABLE, *FEATURES, "shutdown", *given} - self._absent

    def _first_unmet(self, cause: KnownCause) -> str | None:
        return cause.first_unmet(self._possible, self._subject.always_on)

    def why_not_run(self, path: Path, case: Case) -> str | None:
        """Why the case does not apply. A known cause lists what its cases need, and any other case
        needs all that it uses."""
        if not self._absent:
            return None
        if causes := causes_of_case(path.stem):
            unmet = [self._first_unmet(cause) for cause in causes]
            needs = unmet[0] if all(unmet) else None
        else:
            needs = min(self._absent & removable_in(case), default=None)
        whose = "deployment" if self._is_deployed else "model"
        return needs and f"it needs {needs}, which the {whose} does not have"

    def forms_of(self, case: Case) -> Iterable[Case]:
        return adapted(case, self._subject.space, self._absent)

    def may_apply(self, report: Report) -> Iterator[Cause]:
        """The known causes that fit the deployment but did not show, since an adapted case
        may pass only because its timing has shifted."""
        subject, shown = self._subject, {f.cause.title for f in report.findings if f.cause}
        for cause in known_causes() if self._is_deployed and report.cases else ():
            applies = cause.is_in(subject.name, subject.vllm_version) and cause.is_serious
            if applies and cause.title not in shown and not self._first_unmet(cause):
                yield Cause.of(cause)
