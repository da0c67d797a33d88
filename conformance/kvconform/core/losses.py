"""Features that kvconform cannot check on a vLLM, because it has changed what they rely on."""

import textwrap
from dataclasses import dataclass

from kvconform.core import source
from kvconform.core.errors import MissingName, describe

RENAMED: dict[str, str] = {}
"""In the child process: the settings' `[renamed]`, from vLLM's old names to its new ones."""
_MOST_CHARACTERS = 400


def shortened(text: str) -> str:
    return textwrap.shorten(text, _MOST_CHARACTERS, placeholder=" ...")


def one_line(error: BaseException) -> str:
    """The error and the line that raised it, in place of a traceback."""
    if isinstance(error, MissingName):
        return str(error)
    site = source.origin(error)
    return shortened(describe(error)) + (f" (at {site})" if site else "")


def advice(newest_tested: str | None) -> str:
    return (
        f"The newest vLLM that kvconform is tested with is {newest_tested}. This one may have a "
        "bug there, or may have changed something that kvconform relies on.\n"
        'If a name has changed, add old_name = "new_name" under [renamed] in the settings.'
    )


@dataclass(frozen=True)
class Loss:
    feature: str | None
    """As `leave_out` names it. None if nothing at all can be checked."""
    cause: str
    is_a_missing_name: bool = True
    """If not, its round trip went wrong although every name was found."""

    def explained(self, newest_tested: str | None) -> str:
        """What was lost, why, and what to do."""
        if not self.feature:
            return f"nothing can be checked on this vLLM: {self.cause}\n{advice(newest_tested)}"
        return (
            f"{self.feature} cannot be checked on this vLLM: {self.cause}\n{advice(newest_tested)}"
            f'\nTo go on without this feature, add "{self.feature}" to leave_out.'
        )
