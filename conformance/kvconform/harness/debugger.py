"""`replay --pdb`: stops where a rule breaks, and at the subject's own `breakpoint()`."""

import contextlib
import dataclasses
import pdb
import sys
from collections.abc import Iterator

from kvconform import trace
from kvconform.core import source
from kvconform.harness.example import Example
from kvconform.harness.interpreter import Interpreter


def ignore_breakpoints() -> None:
    """Turns `breakpoint()` off, because a case runs many times with nobody watching."""
    sys.breakpointhook = lambda *args, **kwargs: None


def _debugger() -> pdb.Pdb:
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    return debugger


def _stop_in_caller(*args: object, **kwargs: object) -> None:
    _debugger().set_trace(sys._getframe(1))


def _stop_at_each_violation(example: Example) -> None:
    shown = set()

    def look(event: trace.Event) -> None:
        for violation in [v for v in example.violations if v not in shown]:
            shown.add(violation)
            print(f"\n{violation.rule}: {violation.message}\n{violation.evidence}".rstrip())
            if isinstance(event, trace.Crashed):
                _debugger().interaction(None, event.error.__traceback__)
            else:
                _debugger().interaction(
                    source.innermost_frame_of_subject() or sys._getframe(2), None
                )

    example.bench.trace.listen_to_all(look)


@contextlib.contextmanager
def debugging(interpreter: Interpreter) -> Iterator[Interpreter]:
    sys.breakpointhook = _stop_in_caller
    try:
        yield dataclasses.replace(interpreter, watch=_stop_at_each_violation)
    finally:
        sys.settrace(None)
        ignore_breakpoints()
