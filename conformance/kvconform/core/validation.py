"""Turns mistakes in files that people write into messages with file, field and cause."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError, WithJsonSchema

from kvconform.core.errors import UsageError

MAX_FILE_BYTES = 1 << 20
_MAX_ERRORS_SHOWN = 5

Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[str | int]


def suggestion(name: str, valid: Collection[str]) -> str:
    close = difflib.get_close_matches(name, valid, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(valid)}"


def one_of(valid: Collection[str], noun: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in valid:
            raise ValueError(f"unknown {noun} {name!r}; {suggestion(name, valid)}")
        return name

    return AfterValidator(check)


def _is_format_one(value: int) -> int:
    if value != 1:
        raise ValueError(f"format {value} is not known to this kvconform, which reads format 1")
    return value


def _is_quoted(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError('write the version in quotes, such as "0.30": as a number 0.30 is 0.3')
    return value


FormatOne = Annotated[int, AfterValidator(_is_format_one), WithJsonSchema({"const": 1})]
QuotedVersion = Annotated[str, BeforeValidator(_is_quoted)]


def is_version(release: str) -> bool:
    return re.fullmatch(r"latest|v?\d+(\.\d+)+[\w.+]*", release) is not None and ".." not in release


def parsed_version(version: str | None) -> Version | None:
    """Parses a version if it can. A checkout of vLLM that was never built calls itself `dev`."""
    try:
        return Version(version or "")
    except InvalidVersion:
        return None


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:  # a device or a pipe has no size to ask for
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text.encode()) > MAX_FILE_BYTES:
            raise UsageError(f"{path}: larger than the limit of {MAX_FILE_BYTES} bytes")
        return text
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def in_file(file: str, location: Location) -> str:
    """For example `case.yaml:7: actions[0].submit`."""
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return f"{file}: {field.lstrip('.')}" if field else file


def validate_json(model: type[Model], text: bytes, file: str) -> Model:
    """Validates a file that kvconform wrote itself."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: not valid JSON: {error}") from None
    return validate(model, data, lambda at: in_file(file, at), lambda at: model.model_fields)


def validate(
    model: type[Model],
    data: Any,
    place: Callable[[Location], str],
    valid_keys: Callable[[Location], Collection[str]],
) -> Model:
    """Validates a user's data. `place` says where a field was given, and `valid_keys` the keys
    allowed in one."""
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        errors = invalid.errors()
    # A newer format explains every other error, and a misspelt key the one that is missing.
    errors = [e for e in errors if e["loc"] == ("format",) and e["type"] == "value_error"] or errors
    errors.sort(key=lambda error: error["type"] != "extra_forbidden")
    lines = []
    for error in errors[:_MAX_ERRORS_SHOWN]:
        location, cause = error["loc"], error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            cause = f"unknown name; {suggestion(str(location[-1]), valid_keys(location[:-1]))}"
        elif error["type"] == "model_type":
            cause = "expected keys with values"
        lines.append(": ".join(filter(None, (place(location), cause))))
    raise UsageError("\n".join(lines))
