"""A run's options. The command line, pytest's flags and the settings file all set the same ones."""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, WithJsonSchema, field_validator, model_validator

from kvconform.cases.actions import SUITES
from kvconform.cases.format import RuleName, SuiteName
from kvconform.cases.signature import REMOVABLE, feature_of
from kvconform.config import plugins, serve_lines
from kvconform.config.capabilities import Capabilities, Hook, HostTier
from kvconform.config.deployment import Deployment
from kvconform.config.environment import Environment, Readiness, Service
from kvconform.config.model_shape import ModelShape
from kvconform.config.serve_lines import ServeLine
from kvconform.core.errors import UsageError
from kvconform.core.setups import Group, Strict
from kvconform.core.space import Space
from kvconform.core.validation import (
    FormatOne,
    Location,
    QuotedVersion,
    expanded,
    in_file,
    is_version,
    one_of,
    read_text,
    suggestion,
    validate,
)
from kvconform.protocols import CAPABILITIES
from kvconform.rules import RULES

_FEATURES = tuple(dict.fromkeys([*REMOVABLE, *map(feature_of, CAPABILITIES), "queue", *RULES]))
Feature = Annotated[str, one_of(_FEATURES, "feature"), WithJsonSchema({"enum": list(_FEATURES)})]
PythonName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$")]
Operator = Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
_OF_THE_SUBJECT = (
    "claims",
    "reset_hook",
    "fault_hook",
    "model",
    "env",
    "files",
    "service",
    "capabilities",
    "lossy",
    "leave_out",
    "twins",
    "scratch_store",
    "setup",
    "target",
)
_NAME_THE_SUBJECT = ("subject", "kv_transfer_config", "serve")
_NOT_YET_READ = "vllm:serve"
_ONE_OR_MANY_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_HUGGING_FACE_NAME = r"\w[\w.-]*/[\w.-]+(?<!\.json)"
_TABLES: dict[str, type[Strict]] = {
    "model": ModelShape,
    "service": Service,
    "ready": Readiness,
    "capabilities": Capabilities,
    "host_tier": HostTier,
}


def _last_key(location: Location) -> str:
    return str(location[-1]) if location else ""


class Settings(Environment):
    _home: Path = PrivateAttr(default_factory=Path.cwd)
    _deployment: Deployment | None = PrivateAttr(default=None)

    format: FormatOne = 1
    subject: str | None = None
    kv_transfer_config: dict[str, Any] | None = None
    serve: Annotated[tuple[ServeLine, ...], WithJsonSchema(_ONE_OR_MANY_TEXTS)] = ()
    vllm: QuotedVersion | None = None
    against: QuotedVersion | None = None
    device: str | None = None
    worker: Literal["real", "fast", "auto"] = "auto"
    out: Path = Path("kvconform-out")
    strict: bool = False
    watchdog: float = Field(default=30, gt=0, allow_inf_nan=False)
    suite: tuple[SuiteName, ...] = ()
    seconds: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    examples: int | None = Field(default=None, ge=0)
    seed: int = 0
    search: Literal["machine", "walker", "both"] = "both"
    target: tuple[str, ...] = ()
    setup: dict[str, Any] = Field(default_factory=dict)
    exitfirst: bool = False
    shard: tuple[int, int] = (1, 1)
    no_cases: bool = False
    cases: Path = Path("kvconform_cases")
    corpus: Path | None = None
    baseline: Path = Path("kvconform-baseline.yaml")
    claims: tuple[RuleName, ...] = ()
    checks: tuple[Hook, ...] = ()
    reset_hook: Hook | None = None
    fault_hook: Hook | None = None
    model: ModelShape = ModelShape()
    capabilities: Capabilities = Capabilities()
    lossy: bool = False
    scratch_store: bool = False
    leave_out: tuple[Feature, ...] = ()
    twins: dict[Operator, Hook] = Field(default_factory=dict)
    renamed: dict[PythonName, PythonName] = Field(default_factory=dict)

    @field_validator("kv_transfer_config", mode="before")
    @classmethod
    def _parse_json(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return json.loads(read_text(expanded(value[1:])) if value.startswith("@") else value)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"not valid JSON: {error}") from None

    @field_validator("serve", mode="before")
    @classmethod
    def _parse_lines(cls, texts: Any) -> list[ServeLine]:
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)):
            raise ValueError("expected a `vllm serve` command, or a list of two")
        lines = [line for text in texts for line in serve_lines.parse(text)]
        if len(lines) > serve_lines.MAX_LINES:
            raise ValueError("give one `vllm serve` command, or two for a P/D pair")
        return lines

    @field_validator("out", "cases", "corpus", "baseline")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and expanded(path)

    @field_validator("vllm", "against")
    @classmethod
    def _is_not_a_range(cls, release: str | None) -> str | None:
        if release and re.match(r"\s*([<>!~=]=|[<>^]|~\d)", release):
            raise ValueError(
                f'{release!r} is a range; give one release, such as "0.36", or a folder'
            )
        return release

    @field_validator("twins", "renamed", mode="before")
    @classmethod
    def _join_dotted_keys(cls, table: Any) -> Any:
        """Restores dotted keys, because TOML reads an unquoted `a.b = ...` as nested tables."""
        while isinstance(table, dict) and any(isinstance(v, dict) for v in table.values()):
            nested = {k: v if isinstance(v, dict) else {"": v} for k, v in table.items()}
            table = {f"{k}.{n}".rstrip("."): v for k in nested for n, v in nested[k].items()}
        return table

    @field_validator("suite", "checks", "leave_out", "target", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("setup")
    @classmethod
    def _is_a_setup(cls, keys: dict[str, Any]) -> dict[str, Any]:
        keys = {key.replace("-", "_"): value for key, value in keys.items()}
        models = dict.fromkeys(suite.setup for suite in SUITES.values())
        known = [key for model in models for key in model.model_fields]
        for key in keys.keys() - known:
            raise ValueError(f"unknown set-up key {key!r}; {suggestion(key, known)}")
        for model in models:
            own = Space(pinned=keys).pinned_in(model)
            try:
                setup = validate(model, own, _last_key, lambda at: Group.model_fields)
            except UsageError as error:
                raise ValueError(error) from None
            keys |= setup.model_dump(mode="json", exclude_unset=True)
        return keys

    @field_validator("shard", mode="before")
    @classmethod
    def _parse_shard(cls, value: Any) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)/(\d+)", str(value))
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError("expected I/N with I from 1 to N, such as 1/4")
        return int(match[1]), int(match[2])

    @field_validator("device")
    @classmethod
    def _is_installed(cls, name: str) -> str:
        if name not in (devices := plugins.installed("devices")):
            raise ValueError(f"there is no device {name!r}; available: {', '.join(devices)}")
        return name

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.seconds is not None and self.examples is not None:
            raise ValueError("give either seconds or examples, not both")
        for key in ("subject", "kv_transfer_config", "model") if self.serve else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"a `vllm serve` line says what is tested, so leave out {key}")
        return self

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def overridden_by(self, other: "Settings") -> "Settings":
        changes = other.given()
        # These go together: half of one pair from each side would mean something else.
        for keys in (("seconds", "examples"), _NAME_THE_SUBJECT):
            if changes.keys() & keys and not self._only_restates_subject(changes, keys):
                changes = {key: Settings.model_fields[key].default for key in keys} | changes
        merged = self.model_copy(update=changes)
        names_one = any(getattr(self, key) for key in _NAME_THE_SUBJECT)
        if names_one and merged.subject_name != self.subject_name:
            defaults = Settings()
            unset = {key: getattr(defaults, key) for key in _OF_THE_SUBJECT if key not in changes}
            merged = merged.model_copy(update=unset)
            merged.model_fields_set.difference_update(unset)
        names_another_store = self.kv_transfer_config not in (None, merged.kv_transfer_config)
        names_another_store |= bool(self.serve) and self.serve != merged.serve
        if names_another_store and "scratch_store" not in changes:
            merged = merged.model_copy(update={"scratch_store": False})
        return merged

    def _only_restates_subject(self, changes: Mapping[str, Any], keys: tuple[str, ...]) -> bool:
        return "subject" in keys and changes.get("subject") == self.subject_name

    def deployed_as(self, deployment: Deployment) -> "Settings":
        """The settings with the subject that vLLM has read from the lines under `serve`."""
        changes = deployment.model_dump(include={"subject", "kv_transfer_config"})
        settings = self.model_copy(update=changes | {"env": deployment.env | self.env})
        settings._deployment = deployment
        return settings

    @property
    def deployment(self) -> Deployment | None:
        return self._deployment

    @property
    def home(self) -> Path:
        """The settings file's folder, or else the working directory."""
        return self._home

    @property
    def device_name(self) -> str:
        return self.device or ("sim-npu" if self.family == "ascend" else "sim")

    @property
    def simulator_name(self) -> str:
        """The simulator of the same kind of accelerator as the device."""
        return "sim-npu" if "npu" in self.device_name else "sim"

    @property
    def family(self) -> str:
        return self.subject_name.partition(":")[0]

    @property
    def stack(self) -> str:
        """Whose releases are fetched. On an NPU, a user's config means vllm-ascend's connectors."""
        is_for_ascend = "npu" in self.device_name and (self.kv_transfer_config or self.serve)
        return "ascend" if is_for_ascend else self.family

    @property
    def subject_name(self) -> str:
        if self.kv_transfer_config is None:
            return self.subject or (_NOT_YET_READ if self.serve else "reference")
        connector = self.kv_transfer_config.get("kv_connector")
        if self.subject is None and not connector:
            raise UsageError("--kv-transfer-config: kv_connector is missing")
        name = self.subject or f"vllm:{connector}"
        if not name.startswith("vllm:") or (connector and name != f"vllm:{connector}"):
            raise UsageError(f"--kv-transfer-config does not describe the subject {name}")
        return name


def _validate(data: Any, place: Callable[[Any], str]) -> Settings:
    def valid_keys(location: Location) -> Collection[str]:
        names = [part for part in location if isinstance(part, str)]
        return (_TABLES[names[-1]] if names else Settings).model_fields

    return validate(Settings, data, place, valid_keys)


def from_flags(values: Mapping[str, Any], prefix: str = "--") -> Settings:
    given = {key: value for key in Settings.model_fields if (value := values.get(key)) is not None}
    return _validate(given, lambda at: prefix + str(at[0]).replace("_", "-") if at else "")


def _candidates(start: Path) -> Iterator[Path]:
    names = "kvconform.toml", "pyproject.toml"
    paths = (folder / name for folder in (start, *start.parents) for name in names)
    return (path for path in paths if path.is_file())


def from_file(start: Path) -> Settings:
    """Reads the nearest `kvconform.toml` or `[tool.kvconform]`, in `start` or above it."""
    return next(filter(None, map(_read, _candidates(start))), Settings())


def output_folder(start: Path, flag: str | None) -> Path:
    """Finds the output folder even if other options are wrong, so its verdict can be withdrawn."""
    if flag is not None:
        return Settings(out=Path(flag)).out
    for path in _candidates(start):
        try:
            if settings := _read(path):
                return settings.out
        except UsageError:
            return path.parent / expanded(_out_named_in(path) or Settings().out)
    return Settings().out


def _out_named_in(broken: Path) -> str | None:
    with contextlib.suppress(UsageError, tomllib.TOMLDecodeError):
        text = read_text(broken).rpartition("[tool.kvconform]")[2]
        if line := re.search(r"^[ \t]*out[ \t]*=.*$", text, re.MULTILINE):
            return str(tomllib.loads(line[0].strip())["out"])
    return None


def _line_of(text: str, location: Location) -> int:
    """Finds a key's line. tomllib keeps no positions, so look for each key of the path after the
    one before it."""
    position = 0
    for part, index in zip(location, [*location[1:], 0], strict=False):
        if isinstance(part, str):
            name = "[-_]".join(map(re.escape, re.split("[-_]", part)))
            key = re.compile(
                rf"^(?:[^#\n]*?[ \t\[{{,.])??[\"']?{name}[\"']?[ \t]*[=.\]]", re.MULTILINE
            )
            starts = [match.start() for match in key.finditer(text, position)]
            earlier_tables = index if isinstance(index, int) else 0
            position = [position, *starts[: earlier_tables + 1]][-1]
    return 1 + text.count("\n", 0, position)


def _read(path: Path) -> Settings | None:
    text, table = read_text(path), ("tool", "kvconform") if path.name == "pyproject.toml" else ()
    try:
        data: Any = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    for key in table:
        if not isinstance(data, dict) or (data := data.get(key)) is None:
            return None
    if not isinstance(data, dict):
        raise UsageError(f"{path}:{_line_of(text, table)}: write one table, as [tool.kvconform]")
    data = {key.replace("-", "_"): value for key, value in data.items()}
    folder, config = path.parent, data.get("kv_transfer_config")
    if isinstance(config, str) and config.startswith("@"):
        data["kv_transfer_config"] = f"@{folder / expanded(config[1:])}"
    settings = _validate(data, lambda at: in_file(f"{path}:{_line_of(text, (*table, *at))}", at))
    # Paths are relative to the file, wherever the command is run from.
    anchored: dict[str, Any] = {key: folder / getattr(settings, key) for key in ("out", "baseline")}
    if settings.serve:
        anchored["serve"] = tuple(s.model_copy(update={"folder": folder}) for s in settings.serve)
    if settings.corpus:
        anchored["corpus"] = folder / settings.corpus
    if tracebacks := {name: folder / name for name in settings.target if (folder / name).is_file()}:
        anchored["target"] = tuple(str(tracebacks.get(name, name)) for name in settings.target)
    if given := settings.model.config:
        config_path = folder / expanded(given)
        is_a_name = not config_path.exists() and re.fullmatch(_HUGGING_FACE_NAME, str(given))
        config_path = given if is_a_name else config_path
        anchored["model"] = settings.model.model_copy(update={"config": config_path})
    if "cases" in data or (folder / settings.cases).is_dir():
        anchored["cases"] = folder / settings.cases
    for key in ("vllm", "against"):
        if (release := getattr(settings, key)) and not is_version(release):
            anchored[key] = str(folder / expanded(release))
    settings = settings.model_copy(update=anchored)
    settings._home = folder
    return settings


def preset_of(settings: Settings) -> Path | None:
    presets = plugins.installed("presets")
    return (
        presets[settings.family].load()(settings.subject_name)
        if settings.family in presets
        else None
    )


def with_preset(settings: Settings) -> Settings:
    """Adds the services that a bundled subject needs, if it was chosen by name alone."""
    path = None if settings.kv_transfer_config or settings.service else preset_of(settings)
    if not (preset := path and _read(path)):
        return settings
    given = settings.given()
    return settings.model_copy(
        update={k: v for k, v in preset.given().items() if k in _OF_THE_SUBJECT and k not in given}
        | {"kv_transfer_config": preset.kv_transfer_config}
    )
