"""Makes a subject of a `--kv-transfer-config`."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, supports_hma
from vllm.plugins import load_general_plugins

from kvconform.config import environment
from kvconform.core import source
from kvconform.core.errors import UsageError, describe
from kvconform.core.setups import EngineSetup, Group, QueueSetup
from kvconform.protocols import Bench, Capability, Engine, Subject
from kvconform.rules import RULES
from kvconform.sim import process_ids
from kvconform.sim.device import SimSession
from kvconform_adapters.tap import tap
from kvconform_adapters.vllm import compat, disk_tier, platform, profiles
from kvconform_adapters.vllm.choice_of_worker import load_real_worker
from kvconform_adapters.vllm.config import model_config, vllm_config
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.engine_group import Replicas
from kvconform_adapters.vllm.prefill_decode import PrefillDecode
from kvconform_adapters.vllm.profiles import Extra, Profile
from kvconform_adapters.vllm.worker import Placement

_EXTRA = "kv_connector_extra_config"
_LEASE_SECONDS = 30


class _Connector:
    """One connector's config and class, with those of the connectors within it."""

    def __init__(self, given: dict[str, Any], profile: Callable[[Extra], Profile] | None) -> None:
        self.transfer = {"kv_role": "kv_both"} | given
        source.own_packages.update(_foreign(_modules_named_in(given)))  # before it is imported
        try:
            self.cls = KVConnectorFactory.get_connector_class(KVTransferConfig(**self.transfer))
        except Exception as error:
            name = str(given.get("kv_connector"))
            cause = describe(error) + _near_names(name, given.get("kv_connector_module_path"))
            raise UsageError(f"cannot load the connector {name}: {cause}") from None
        extra = given.get(_EXTRA) or {}
        ancestors = (c.__module__ for c in self.cls.__mro__ if issubclass(c, KVConnectorBase_V1))
        source.own_packages.update(_foreign(ancestors))
        self.profile = profile(extra) if profile else profiles.of(self.cls, extra)
        source.own_packages.update(filter(None, [self.profile.wraps]))
        dropped = profiles.SIZE_KEYS if self.profile.sizes else ()
        self.extra = {
            **self.profile.defaults,
            **{k: v for k, v in extra.items() if k not in dropped},
        }
        within = self.extra[self.profile.children] if self.profile.children else ()
        self.children = [_Connector(child, None) for child in within]

    def __iter__(self) -> Iterator["_Connector"]:
        yield self
        for child in self.children:
            yield from child

    def options(self) -> dict[str, Sequence[Any]]:
        options: dict[str, Sequence[Any]] = {key: [v] for key, v in self.profile.always.items()}
        if "prefill-decode" in self.profile.capabilities and compat.LAYS_OUT_BY_HEAD:
            options["single_decoder"] = (False, True)
        for key, option in self.profile.options.items():
            options[key] = tuple(option.spellings)
            if option.key in self.extra:  # the user's own value stays as it is
                own = self.extra[option.key]
                options[key] = [k for k, v in option.spellings.items() if v == own][:1] or [
                    _unlisted(key, own)
                ]
        return options

    def capabilities(self) -> set[Capability]:
        own: set[Capability] = {*self.profile.capabilities, "drafts", "mla", "context-parallel"}
        if self.profile.ranks_can_share_a_process:
            own.add("ranks")
        if supports_hma(self.cls):
            own.update(("hybrid", "state", "match-unit") if compat.HAS_MATCH_UNIT else ["hybrid"])
        if self.cls.reset_cache is not KVConnectorBase_V1.reset_cache:
            own.add("external-reset")
        if self.children:
            own.add("load-failure")
        within = [child.capabilities() for child in self.children]
        of_any: set[Capability] = {"prefill-decode"}.intersection(set().union(*within))  # type: ignore[assignment]
        return own.difference(self.profile.lacks).intersection(*within) | of_any

    def config_for(self, setup: EngineSetup) -> dict[str, Any]:
        profile, extra = self.profile, {}
        for key, option in profile.options.items():
            extra[option.key] = option.spellings.get(getattr(setup, key), getattr(setup, key))
        extra |= {**self.extra, **(profile.sizes(setup) if profile.sizes else {})}
        if profile.children:
            extra[profile.children] = [child.config_for(setup) for child in self.children]
        return self.transfer | {_EXTRA: extra}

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


def _foreign(modules: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules} - {"vllm", "kvconform_adapters"}


def _unlisted(key: str, value: Any) -> Any:
    """The neutral value for one of the user's own that the search would not have tried."""
    if key == "eviction":
        return "arc"  # any policy but LRU is treated alike
    return value if key == "blocks_per_chunk" else bool(value)


def _folder_of(bench: Bench) -> str:
    if "folder" not in bench.kept:
        fresh = tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True)
        bench.kept["folder"] = bench.cleanup.enter_context(fresh)
    return str(bench.kept["folder"])


def connector_subject(
    name: str,
    given: dict[str, Any],
    version: str,
    profile: Callable[[Extra], Profile] | None = None,
) -> Subject:
    compat.prepare()
    model_config(EngineSetup())  # its imports are better done outside an example
    platform.claim_triton()
    load_general_plugins()  # one may register the connector
    connector = _Connector({"kv_connector": name} | given, profile)
    platform.claim_cuda()
    capabilities = connector.capabilities()
    options: dict[str, Sequence[Any]] = {"retention": (False, True)} if compat.HAS_RETENTION else {}
    options["full_graphs"] = (False, True)
    if compat.LAYS_OUT_BY_HEAD:
        options["head_major"] = (False, True)
    if compat.HAS_V1_RUNNER:
        options["v1_runner"] = (False, True)
    for part in connector:
        options |= part.options()
    keeps_state = any(part.profile.keeps_state for part in connector)
    modules = [*(part.cls.__module__ for part in connector), *_modules_named_in(given)]
    foreign = [name for name in dict.fromkeys(modules) if name.partition(".")[0] != "vllm"]
    if _foreign(foreign):
        capabilities.add("thread-switches")
    if keeps_state:  # and so is probed
        capabilities.add("multimodal")
        if capabilities.isdisjoint({"prefill-decode", "host-tier"}):
            capabilities |= {"engines"}.difference(*(part.profile.lacks for part in connector))  # type: ignore[arg-type]

    def one_engine(
        bench: Bench, setup: EngineSetup, role: str | None, placement: Placement
    ) -> VllmEngine:
        transfer = environment.fill(connector.config_for(setup), lambda tmp: _folder_of(bench))
        transfer |= {"kv_role": role} if role else {}
        transfer[_EXTRA] |= size(setup) if (size := bench.subject.host_tier_size) else {}
        if setup.disk_tier and "disk tier" not in bench.kept:
            bench.kept["disk tier"] = disk_tier.faults(Path(_folder_of(bench)))
            bench.stores.append(bench.kept["disk tier"])
        config = vllm_config(setup, transfer, "hybrid" in capabilities, bench.device.torch_device)
        with contextlib.ExitStack() as scope:
            for stand_ins in dict.fromkeys(part.profile.stand_ins for part in connector):
                scope.enter_context(stand_ins(bench) if stand_ins else contextlib.nullcontext())
            # Some connectors pass what they know between their roles as statistics.
            engine = VllmEngine(config, setup, bench, placement, collects_stats=keeps_state)
        for each in engine.connectors if connector.profile.at_shutdown else ():
            tap(each, "shutdown", connector.profile.at_shutdown)  # type: ignore[arg-type]
        return engine

    def engine(setup: EngineSetup, bench: Bench) -> Engine:
        make = functools.partial(one_engine, bench)
        if setup.thread_switches and isinstance(bench.device, SimSession):
            bench.device.switch_threads(setup.thread_switches)
        if "prefill-decode" in bench.subject.capabilities:
            leases = [part.extra.get("kv_lease_duration", 0) for part in connector]
            return PrefillDecode(make, setup, bench, max(leases) or _LEASE_SECONDS)
        if setup.engines > 1:
            bench.cleanup.enter_context(process_ids.one_for_each_engine())
            return Replicas(make, setup)
        return make(setup, None, Placement())

    def queue(setup: QueueSetup, bench: Bench) -> Any:
        assert connector.profile.queue
        engine_setup = EngineSetup(
            groups=(Group(block_size=setup.block_size),),
            max_model_len=max(8, setup.block_size),
            spare_blocks=setup.device_blocks,
            host_blocks=setup.host_blocks,
        )
        bench = dataclasses.replace(bench, worker="fast")  # no runner takes part
        return connector.profile.queue(one_engine(bench, engine_setup, None, Placement()), bench)

    has_queue = connector.profile.queue and options.get("blocks_per_chunk", [1])[0] == 1
    return Subject(
        name=f"vllm:{name}",
        engine=engine,
        queue=queue if has_queue else None,
        capabilities=capabilities,
        options=options,
        claims=connector.profile.claims,
        keeps_state=keeps_state,
        load_real_worker=load_real_worker,
        control=None
        if "prefill-decode" in capabilities
        else lambda: _as_control(reference_subject("", version)),
        answers_for_engine=not foreign,
        modules=foreign,
        loaded=[str(part) for part in connector],
        notes=[note for part in connector for note in part.profile.notes],
        problems=[problem for part in connector for problem in part.profile.problems],
        vllm_version=version,
    )


def _as_control(reference: Subject) -> Subject:
    """It can run these too, though its own search has no use for them."""
    more: set[Capability] = {"multimodal", "thread-switches"}
    return dataclasses.replace(reference, capabilities={*reference.capabilities, *more})


@functools.cache
def reference_subject(variant: str, version: str) -> Subject:
    from kvconform_adapters.vllm import reference_connector

    reference_connector.parts_of(variant)  # refuses an unknown one
    config = {
        "kv_connector_module_path": reference_connector.__name__,
        _EXTRA: {"variant": variant},
    }
    subject = connector_subject(reference_connector.ReferenceConnector.__name__, config, version)
    name = f"vllm:reference:{variant}".removesuffix(":")
    return dataclasses.replace(subject, name=name, claims=tuple(RULES))
