"""The ways in which a run ends without a verdict on its subject."""


class UsageError(Exception):
    """A wrong option, setting or case file. Shown without a traceback; the exit status is 2."""


class Unmodelled(RuntimeError):
    """The subject used something that the harness does not model, so nothing after it counts."""


class Deadlock(BaseException):
    """The engine's thread can never go on.

    Not an `Exception`, so that a subject's own error handling cannot swallow it.
    """
