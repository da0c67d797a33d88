"""The one checked way to touch a name of vLLM's.

An import or an attribute fails loudly when vLLM renames it. A patch, a probe, an override or a
config key would fail in silence, and so switch a check off or blame the subject. Those go through
the functions here, which raise `MissingName` instead and follow the settings' `[renamed]`.
"""

import abc
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kvconform.core.errors import MissingName
from kvconform.core.losses import RENAMED, Loss, one_line
from kvconform.core.validation import parsed_version
from kvconform_adapters import tap as taps
from kvconform_adapters.vllm.releases import NEWEST_TESTED, OLDEST_TESTED
from kvconform_adapters.vllm.seams import sources

Class = TypeVar("Class", bound=type)


@functools.cache
def _release() -> Version:
    """A checkout with no tags calls itself 0.1.dev, or has no version. It counts as the newest."""
    version = parsed_version(getattr(sys.modules["vllm"], "__version__", ""))
    is_known = version and version >= Version(OLDEST_TESTED)
    return Version(version.base_version if version and is_known else NEWEST_TESTED)


@functools.cache
def is_among(releases: str) -> bool:
    """Whether this vLLM is one of `releases`, such as `>=0.34`."""
    return _release() in SpecifierSet(releases)


def _is_there(owner: Any, name: str) -> bool:
    return hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ())


def new_spelling(name: str) -> str:
    """What `[renamed]` calls a name now. Its keys and values may name the owner too."""
    spellings = (new for old, new in RENAMED.items() if old.rpartition(".")[2] == name)
    return next(spellings, name).rpartition(".")[2]


def spelling(owner: Any, name: str) -> str:
    """What `owner` calls it. The base of `--against` still has the old name."""
    if not RENAMED or not _is_there(owner, new := new_spelling(name)):
        return name
    is_ours = type(owner).__module__.startswith("kvconform")
    return new if is_ours or not _is_there(owner, name) else name


def _checked(owner: Any, name: str) -> str:
    if not _is_there(owner, name := spelling(owner, name)):
        raise MissingName(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return name


def has(owner: Any, name: str, releases: str) -> bool:
    """Whether to take the path for a vLLM with this name, which `releases` are known to have.

    If one of those lacks it, the name has changed and the release is no older for that. So the
    answer is still yes, and code that goes on to use the name fails by naming it.
    """
    return is_among(releases) or _is_there(owner, spelling(owner, name))


def get(owner: Any, name: str) -> Any:
    return getattr(owner, _checked(owner, name))


def optional(owner: Any, name: str, releases: str, default: Any = None) -> Any:
    """An attribute that only `releases` are known to have."""
    return get(owner, name) if has(owner, name, releases) else default


def fields(cls: type, releases: str, **values: Any) -> dict[str, Any]:
    """Arguments of a dataclass that only `releases` are known to take."""
    return {_checked(cls, k): value for k, value in values.items() if has(cls, k, releases)}


def patch(owner: Any, releases: str | None = None, /, **values: Any) -> None:
    """Replace attributes that exist. With `releases`, other releases may lack them."""
    for name, value in values.items():
        if releases is None or has(owner, name, releases):
            setattr(owner, _checked(owner, name), value)


def tap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of a method through `wrapper(method, *args, **kwargs)`."""
    taps.tap(owner, _checked(owner, name), wrapper)


def module_of(definition: Any) -> ModuleType:
    """Where a class or function is defined. Unlike a module's name, this follows a move."""
    return sys.modules[definition.__module__]


def config_key(key: str, releases: str) -> str | None:
    """How this vLLM spells a key of `kv_connector_extra_config`. None if it is too old for it."""
    for spelt in dict.fromkeys([new_spelling(key), key]):
        if sources.connectors_mention(spelt):
            return spelt
    if is_among(releases):
        raise MissingName(f"the config key {key}")
    return None


@contextlib.contextmanager
def needed_for(feature: str, losses: list[Loss]) -> Iterator[None]:
    """A name that is missing in this scope loses only `feature`, and ends the scope."""
    try:
        yield
    except MissingName as error:
        losses.append(Loss(feature, one_line(error)))


def _ignoring_new_keywords(method: Any) -> Any:
    if isinstance(method, staticmethod | classmethod):
        return type(method)(_ignoring_new_keywords(method.__func__))
    if not inspect.isfunction(method) or inspect.getfullargspec(method).varkw:
        return method
    known = inspect.signature(method).parameters

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **{key: value for key, value in kwargs.items() if key in known})

    return call


def stand_in(cls: Class) -> Class:
    """For a class of ours that vLLM calls. Its methods answer to their new spellings too, and
    ignore keywords that vLLM has added since."""
    for name, member in list(vars(cls).items()):
        if name == "__init__" or not name.startswith("_"):
            for spelt in {name, new_spelling(name)}:
                setattr(cls, spelt, _ignoring_new_keywords(member))
    abc.update_abstractmethods(cls)
    return cls


def require_overridden(cls: type, **only_in: str) -> None:
    """Each public method of `cls` must override one of vLLM's, or nothing would ever call it.
    `only_in` gives the releases for those that not all have."""
    added = {new_spelling(name) for name in vars(cls) if new_spelling(name) != name}
    for name in vars(cls).keys() - added:
        is_due = not name.startswith("_") and is_among(only_in.get(name, ""))
        if is_due and not any(_is_there(base, spelling(base, name)) for base in cls.__bases__):
            raise MissingName(f"{cls.__bases__[0].__name__}.{name}")
