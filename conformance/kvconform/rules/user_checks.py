"""The checks that a user names in the settings. Their code is neither ours nor the subject's."""

import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from kvconform import trace
from kvconform.core.errors import UsageError, clipped
from kvconform.rules import RULES
from kvconform.rules.checker import Checker, Consequence


def validated(checks: dict[str, Any]) -> list[type[Checker]]:
    """Validates the classes that the settings' `checks` resolved to."""
    taken = set(RULES)
    for given, check in checks.items():
        if problem := _problem_with(check, taken):
            raise UsageError(f"checks: {given} {problem}")
        taken.add(check.name)
    return list(checks.values())


def _problem_with(check: Any, taken: set[str]) -> str | None:
    if not (isinstance(check, type) and issubclass(check, Checker)):
        return "is not a subclass of kvconform.rules.Checker"
    if not re.fullmatch(r"[\w-]{1,64}", str(getattr(check, "name", ""))):
        return "needs a `name` of letters, digits and hyphens"
    if check.name in taken:
        return f"has the name of another rule, {check.name}"
    if getattr(check, "consequence", None) not in get_args(Consequence):
        return f"needs a `consequence`, one of {', '.join(get_args(Consequence))}"
    if not trace.handlers_of(check):
        return "has no `on_<event>` method, so it could never fail"
    return None


def start(checker: Checker, events: trace.Trace) -> None:
    """Subscribes a user's check, and catches what its handlers raise. A handler runs in the midst
    of the subject's calls, where what it raised would look like the subject's crash, or be
    swallowed by it."""

    def guarded(method: Callable[..., None], *event: trace.Event) -> None:
        checker.exercised |= bool(event)
        try:
            method(*event)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            stack = "".join(traceback.format_list(frames)).rstrip()
            if isinstance(error, AssertionError) and event:
                checker.fail(str(error) or f"failed: {frames[-1].line}", None, stack)
            else:
                reason = f"the check {checker.name} raised {error!r}:\n{stack}"
                events.emit(trace.Inconclusive(clipped(reason, 5000)))

    for name, event_type in trace.handlers_of(type(checker)).items():
        events.listen(event_type, partial(guarded, getattr(checker, name)))
    guarded(checker.setup)
