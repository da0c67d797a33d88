"""A case: a suite, a set-up, actions and a schedule."""

from collections.abc import Mapping
from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    field_serializer,
    field_validator,
)

from kvconform.cases.actions import SUITES, Action, Submit
from kvconform.core.setups import Strict
from kvconform.core.validation import FormatOne, QuotedVersion, one_of, parsed_version
from kvconform.rules import RULES

MAX_ACTIONS = 2000
MAX_SCHEDULE = 4096

SuiteName = Annotated[str, one_of(SUITES, "suite"), WithJsonSchema({"enum": list(SUITES)})]
RuleName = Annotated[str, one_of(RULES, "rule"), WithJsonSchema({"enum": list(RULES)})]


def _is_specifier(text: str) -> str:
    SpecifierSet(text)
    return text


class KnownFailure(Strict):
    subject: str
    vllm: Annotated[QuotedVersion, AfterValidator(_is_specifier)] | None = None
    rule: RuleName

    def covers(self, subject: str, vllm_version: str | None) -> bool:
        if self.vllm is None or vllm_version is None:
            return subject == self.subject and self.vllm is None
        version = parsed_version(vllm_version)
        in_range = version and SpecifierSet(self.vllm).contains(version, prereleases=True)
        return subject == self.subject and bool(in_range)


def _as_mapping(entry: Any) -> Any:
    """`- step`, `- step:` and `- step: {}` all mean the same."""
    if isinstance(entry, str):
        return {entry: {}}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ValueError("an action is one name with its arguments, such as `step: {times: 2}`")
    return {name: {} if arguments is None else arguments for name, arguments in entry.items()}


def _action_list(suite: str) -> TypeAdapter[Any]:
    fields: Any = {name: (action | None, None) for name, action in SUITES[suite].actions.items()}
    entry: Any = create_model("Action", __base__=Strict, **fields)
    entries = list[Annotated[entry, BeforeValidator(_as_mapping)]]
    return TypeAdapter(Annotated[entries, Field(max_length=MAX_ACTIONS)])


_action_lists = {suite: _action_list(suite) for suite in SUITES}


def _refuse_misspelt_prefixes(submits: list[Submit]) -> None:
    """Refuses a prefix that differs from a request's name only in case. A prefix need not name a
    request, so such a slip would silently share nothing."""
    names = {submit.request for submit in submits}
    folded = {name.casefold().strip(): name for name in names}
    for prefix in (submit.prefix for submit in submits if submit.prefix not in names):
        if prefix and (meant := folded.get(prefix.casefold().strip())):
            raise ValueError(f"prefix: no request is called {prefix!r}; did you mean {meant!r}?")


class Case(Strict):
    format: FormatOne
    title: str | None = None
    source: str | None = None
    subject: str | None = None
    vllm: QuotedVersion | None = None
    kv_transfer_config: dict[str, Any] | None = None
    suite: SuiteName
    setup: dict[str, Any] = Field(default_factory=dict)
    actions: tuple[Action, ...]
    audit_limit: int | None = Field(default=None, ge=1)
    """The most prompts that the audit asks for. By default it reads back all that can be hit."""
    schedule: tuple[Annotated[int, Field(ge=0)], ...] = Field(default=(), max_length=MAX_SCHEDULE)
    prompt_salt: Annotated[str, Field(max_length=64)] | None = None
    known_failures: tuple[KnownFailure, ...] = ()

    @field_validator("setup", mode="before")
    @classmethod
    def _fits_suite(cls, setup: Any, info: ValidationInfo) -> Any:
        if "suite" not in info.data:
            return {}
        parsed = SUITES[info.data["suite"]].setup.model_validate({} if setup is None else setup)
        return parsed.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    @field_validator("actions", mode="plain")
    @classmethod
    def _parse_actions(cls, actions: Any, info: ValidationInfo) -> tuple[Action, ...]:
        if "suite" not in info.data:
            return ()
        entries = _action_lists[info.data["suite"]].validate_python(actions)
        parsed = tuple(getattr(entry, *entry.model_fields_set) for entry in entries)
        _refuse_misspelt_prefixes([action for action in parsed if isinstance(action, Submit)])
        return parsed

    @field_serializer("actions")
    def _name_actions(self, actions: tuple[Action, ...]) -> list[dict[str, Any]]:
        return [{action.name: action.arguments()} for action in actions]

    @property
    def content(self) -> str:
        """The same for two cases that run alike, whatever they are called or remember."""
        return repr(
            (self.suite, sorted(self.setup.items()), self.actions, self.schedule, self.audit_limit)
        )

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
