"""What a connector needs around it: variables, files and services, with their placeholders."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from kvconform.core.setups import Strict

TMP = "{tmp}"
SET_BY_USER = "KVCONFORM_SET_BY_USER"
"""In the child: the names under `env`, as against variables that merely happen to be set."""
_PLACEHOLDER = re.compile(r"\{(tmp|python|port(?::[\w-]+)?)\}")

Text = Annotated[str, Field(coerce_numbers_to_str=True)]


def variables_set_by_user() -> dict[str, str]:
    names = os.environ.get(SET_BY_USER, "").split(",")
    return {name: os.environ[name] for name in names if name in os.environ}


def fill(value: Any, lookup: Callable[[str], object]) -> Any:
    """Replace the placeholders in all the strings of `value`. One that is a whole string and
    stands for a number becomes that number."""
    if isinstance(value, dict):
        return {key: fill(item, lookup) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fill(item, lookup) for item in value]
    if not isinstance(value, str):
        return value
    if (whole := _PLACEHOLDER.fullmatch(value)) and whole[1].startswith("port"):
        return lookup(whole[1])
    return _PLACEHOLDER.sub(lambda match: str(lookup(match[1])), value)


def _ports_in(words: tuple[str, ...]) -> Iterator[str]:
    found = (match for word in words for match in _PLACEHOLDER.finditer(word))
    return (match[0] for match in found if match[1].startswith("port"))


def _stays_inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise ValueError("a file's name must be relative to {tmp}, and stay inside it")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]


class Readiness(Strict):
    """All that is given must hold."""

    port: Text | None = None
    http: Annotated[str, Field(pattern="^/")] | None = None
    """A path on that port, which must answer with a status below 400."""
    log: str | None = None

    @field_validator("port")
    @classmethod
    def _is_a_port(cls, port: str) -> str:
        if not re.fullmatch(r"\d{1,5}|\{port(:[\w-]+)?\}", port):
            raise ValueError('expected "{port}", "{port:NAME}" or a number')
        return port


class Service(Strict):
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    command: tuple[Text, ...] = Field(min_length=1)
    ready: Readiness = Readiness()
    timeout: float = Field(default=60, gt=0, allow_inf_nan=False)

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, command: Any) -> Any:
        return shlex.split(command) if isinstance(command, str) else command

    @model_validator(mode="after")
    def _can_tell_when_ready(self) -> Self:
        if not self.ready_port and (self.ready.http or not self.ready.log):
            raise ValueError("put {port} in the command, or give ready.port or ready.log")
        return self

    @property
    def ready_port(self) -> str | None:
        if self.ready.port or (self.ready.log and not self.ready.http):
            return self.ready.port
        return next(_ports_in(self.command), None)

    @property
    def label(self) -> str:
        return self.name or re.sub(r"[^\w.-]", "", Path(self.command[0]).name) or "service"


class Environment(Strict):
    env: dict[str, Text] = Field(default_factory=dict)
    files: dict[FileName, str] = Field(default_factory=dict)
    service: tuple[Service, ...] = ()
