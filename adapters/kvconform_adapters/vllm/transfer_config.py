"""Reads a `--kv-transfer-config`: which classes it names, and what those can do."""

import dataclasses
import difflib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from tempfile import gettempdir
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, supports_hma

from kvconform.config.environment import TMP
from kvconform.core import source
from kvconform.core.errors import UsageError, describe
from kvconform.core.features import Keys
from kvconform.core.losses import Loss
from kvconform.core.setups import EngineSetup
from kvconform.protocols import NOT_FOR_A_PAIR, Capability
from kvconform_adapters.vllm import cache_specs, compat, profiles, seams
from kvconform_adapters.vllm.profiles import Extra, Option, Profile

EXTRA = "kv_connector_extra_config"
DECODE_ENGINE = "decode_engine"
"""A key of kvconform's own in the config of a P/D pair: the config of its decode engine."""


class TransferConfig:
    """One connector's config and class, with those of the connectors within it."""

    def __init__(self, given: dict[str, Any], profile: Callable[[Extra], Profile] | None) -> None:
        self.transfer: dict[str, Any] = {"kv_role": "kv_both"} | given
        source.own_packages.update(own_packages(_modules_named_in(given)))  # before it is imported
        name = str(given.get("kv_connector"))
        try:
            self.cls = KVConnectorFactory.get_connector_class(KVTransferConfig(**self.transfer))
        except Exception as error:
            cause = describe(error) + _near_names(name, given.get("kv_connector_module_path"))
            raise UsageError(f"cannot load the connector {name}: {cause}") from None
        extra = given.get(EXTRA) or {}
        ancestors = (c.__module__ for c in self.cls.__mro__ if issubclass(c, KVConnectorBase_V1))
        source.own_packages.update(own_packages(ancestors))
        self.profile = profile(extra) if profile else profiles.of(self.cls, name, extra)
        source.own_packages.update(filter(None, [self.profile.wraps]))
        self.losses: list[Loss] = []
        self._options = dict(self._options_of_this_release())
        self.extra = {
            **self.profile.defaults,
            **{k: v for k, v in extra.items() if k not in self.profile.size_keys},
        }
        within = self.extra[self.profile.children] if self.profile.children else ()
        self.children = [TransferConfig(child, None) for child in within]

    def _options_of_this_release(self) -> Iterator[tuple[str, Option]]:
        for feature, option in self.profile.options.items():
            with seams.needed_for(feature, self.losses):
                if option.releases is None:
                    yield feature, option
                elif option.is_top_level:
                    known = seams.fields(KVTransferConfig, option.releases, **{option.key: None})
                    yield from ((feature, dataclasses.replace(option, key=key)) for key in known)
                elif key := seams.config_key(option.key, option.releases):
                    yield feature, dataclasses.replace(option, key=key)

    def __iter__(self) -> Iterator["TransferConfig"]:
        yield self
        for child in self.children:
            yield from child

    def options(self) -> dict[str, Sequence[Any]]:
        options: dict[str, Sequence[Any]] = {key: [v] for key, v in self.profile.always.items()}
        if "prefill-decode" in self.profile.capabilities and compat.LAYS_OUT_BY_HEAD:
            options |= dict.fromkeys(("single_decoder", "single_prefiller"), (False, True))
        for key, option in self._options.items():
            options[key] = tuple(option.spellings)
            given = self.transfer if option.is_top_level else self.extra
            if option.key in given:  # the user's own value stays as it is
                own = given[option.key]
                options[key] = [k for k, v in option.spellings.items() if v == own][:1] or [
                    _unlisted(key, own)
                ]
        return options

    def capabilities(self) -> set[Capability]:
        own: set[Capability] = {*self.profile.capabilities, "drafts", "mla", "context-parallel"}
        own.update(("streaming", "pause", "census"))
        if self.profile.ranks_can_share_a_process:
            own.update(("ranks", "stages"))
        if not self.profile.stand_ins:
            own.add("kill")
        if supports_hma(self.cls):
            own.update(("hybrid", "state", "match-unit") if compat.HAS_MATCH_UNIT else ["hybrid"])
            # Others may never have been meant for these, and get them only from the settings.
            own |= cache_specs.layouts_of_this_release()
        if self.cls.reset_cache is not KVConnectorBase_V1.reset_cache:
            own.add("external-reset")
        if self.children:
            own.add("load-failure")
        within = [child.capabilities() for child in self.children]
        if self.profile.keeps_state and own.isdisjoint({"prefill-decode", "host-tier"}):
            own.add("engines")  # unless probing finds otherwise
        shared = own.difference(self.profile.lacks).intersection(*within)
        shared |= {"prefill-decode", "appended-token"} & set().union(*within)
        return shared - NOT_FOR_A_PAIR if "prefill-decode" in shared else shared

    @property
    def endangered(self) -> list[str]:
        """The keys that name a place of the user's, which the connector would overwrite."""
        keys = (key for key in self.profile.overwrites if key in self.extra)
        return [key for key in keys if not str(self.extra[key]).startswith((TMP, gettempdir()))]

    def _spelt(self, setup: EngineSetup, defaults_too: bool) -> tuple[Keys, Keys]:
        """The set-up's options, as keys of the config itself and of its extra config."""
        top_level: Keys = {}
        extra: Keys = {}
        for key, option in self._options.items():
            value = getattr(setup, key)
            is_default = value == next(iter(option.spellings))
            if option.applies_to(setup) and (defaults_too or not is_default):
                spelling = option.spellings.get(value, value)
                (top_level if option.is_top_level else extra)[option.key] = spelling
        return top_level, extra

    def config_for(self, setup: EngineSetup, scratch_store: bool) -> dict[str, Any]:
        profile, extra = self.profile, self._spelt(setup, defaults_too=True)[1]
        extra |= {**self.extra, **(profile.sizes(setup) if profile.sizes else {})}
        extra |= {} if scratch_store else {key: f"{TMP}/{key}" for key in self.endangered}
        if profile.children:
            extra[profile.children] = [c.config_for(setup, scratch_store) for c in self.children]
        return self._top_level_keys(setup) | self.transfer | {EXTRA: extra}

    def _top_level_keys(self, setup: EngineSetup) -> Keys:
        """With those of the connectors within, since the engine reads only the outermost config."""
        spelt = (part._spelt(setup, defaults_too=False)[0] for part in self)
        return {key: value for top_level in spelt for key, value in top_level.items()}

    def as_typed(self, setup: EngineSetup) -> dict[str, Any]:
        """The user's config, with the options in which the set-up departs from the defaults."""
        extra = self._spelt(setup, defaults_too=False)[1] | (self.transfer.get(EXTRA) or {})
        extra = dict(self.profile.at_serving_size(setup)) | extra
        if self.profile.children:
            extra[self.profile.children] = [child.as_typed(setup) for child in self.children]
        return self._top_level_keys(setup) | self.transfer | ({EXTRA: extra} if extra else {})

    def modules_outside_vllm(self) -> list[str]:
        modules = [*(part.cls.__module__ for part in self), *_modules_named_in(self.transfer)]
        return [name for name in dict.fromkeys(modules) if name.partition(".")[0] != "vllm"]

    def __str__(self) -> str:
        return f"{self.cls.__module__}.{self.cls.__qualname__} from {inspect.getfile(self.cls)}"


def _near_names(name: str, module: str | None) -> str:
    names = list(KVConnectorFactory._registry)
    if module:
        members = vars(sys.modules[module]) if module in sys.modules else {}
        classes = {key: cls for key, cls in members.items() if inspect.isclass(cls)}
        names = [key for key, cls in classes.items() if issubclass(cls, KVConnectorBase_V1)]
    if name in names or not names:
        return ""
    return f"; the nearest names are {', '.join(difflib.get_close_matches(name, names, cutoff=0))}"


def _modules_named_in(config: Any) -> Iterator[str]:
    """Such as a plug-in tier's or spec's, within one of vLLM's own connectors."""
    if isinstance(config, dict):
        yield from (
            v for k, v in config.items() if k.endswith("module_path") and isinstance(v, str)
        )
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from _modules_named_in(part)


def own_packages(modules: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules} - {"vllm", "kvconform_adapters"}


def _unlisted(key: str, value: Any) -> Any:
    """The neutral value for one of the user's own that the search would not have tried."""
    if key == "eviction":
        return "arc"  # any policy but LRU is treated alike
    if key == "store_trigger":
        return "on_compute"
    return value if key == "blocks_per_chunk" else bool(value)
