"""One known failure of the user's baseline."""

from kvconform.cases.format import KnownFailure
from kvconform.cases.signature import same_across_versions
from kvconform.core.validation import parsed_version
from kvconform.rules.checker import Violation


class Entry(KnownFailure):
    rule: str
    """It may be one of the user's `checks`, whose names only the child knows."""
    case: str
    """Relative to the baseline file."""
    where: str | None = None
    detail: str | None = None
    link: str | None = None
    conditions: tuple[str, ...] | None = None
    """What the case needed in order to fail when it was listed."""

    def applies_to(self, vllm_version: str | None) -> bool:
        """Whether the entry is tried on this vLLM. Every entry is tried on a development version,
        whose number says little."""
        version = parsed_version(vllm_version)
        is_in_development = bool(vllm_version) and (version is None or version.is_devrelease)
        return is_in_development or self.covers(self.subject, vllm_version)

    def describes(self, violation: Violation) -> bool:
        listed = self.rule, self.where or violation.where, self.detail or violation.detail
        return same_across_versions(listed, violation.place)
