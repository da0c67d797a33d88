"""Collects the errors that a subject logs, since most connectors log one and carry on."""

import contextlib
import functools
import logging
from typing import Any

from kvconform.core.errors import clipped, describe

_MOST = 5
_since_taken: list[str] = []
_exceptions: list[BaseException] = []


def _note(record: logging.LogRecord) -> None:
    error = record.exc_info[1] if record.exc_info else None
    is_an_error = record.levelno >= (logging.WARNING if error else logging.ERROR)
    if error and record.levelno >= logging.ERROR:
        _exceptions.append(error)
    if is_an_error and len(_since_taken) < _MOST:
        text = f"{record.filename}:{record.lineno}: {clipped(record.getMessage())}"
        text += f" ({describe(error)})" if error else ""
        _since_taken.extend({text} - {*_since_taken})


@functools.cache
def collect() -> None:
    """Starts collecting. It hooks the record factory, because vLLM's and LMCache's loggers do not
    propagate."""
    make = logging.getLogRecordFactory()

    def make_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        with contextlib.suppress(Exception):  # as in logging, a bad format must not raise
            _note(record)
        return record

    logging.setLogRecordFactory(make_and_note)


def exceptions() -> list[BaseException]:
    """The exceptions that were logged as errors since the last `take`."""
    return list(_exceptions)


def take() -> list[str]:
    _exceptions.clear()
    taken, _since_taken[:] = list(_since_taken), []
    return taken
