"""The ways in which a run ends without a verdict on its subject."""

from kvconform.core.redaction import redacted

MAX_MESSAGE_CHARACTERS = 1000


def clipped(text: str, limit: int = MAX_MESSAGE_CHARACTERS) -> str:
    """Makes a subject's text fit to be saved. It may be huge, quote a secret of the config, or hold
    a file name that is not UTF-8."""
    text = redacted(text)
    cut = f" [{len(text) - limit} more characters left out]" if len(text) > limit else ""
    return text[:limit].encode(errors="backslashreplace").decode() + cut


def describe(error: BaseException) -> str:
    return clipped(f"{type(error).__name__}: {error}".removesuffix(": "))


class UsageError(Exception):
    """A wrong option, setting or case file. Shown without a traceback; the exit status is 2."""


class Unmodelled(RuntimeError):
    """The subject used something that the harness does not model, so nothing after it counts."""


class MissingName(Unmodelled):
    """kvconform relies on a name that this vLLM does not have."""

    def __init__(self, name: str) -> None:
        super().__init__(f"kvconform relies on {name}, which this vLLM does not have")


class Deadlock(BaseException):
    """The engine's thread can never go on.

    Not an `Exception`, so that a subject's own error handling cannot swallow it.
    """
