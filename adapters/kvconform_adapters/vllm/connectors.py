"""Makes a subject of a `--kv-transfer-config`."""

import contextlib
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from vllm.plugins import load_general_plugins

from kvconform.config import environment
from kvconform.core.redaction import without_secrets
from kvconform.core.setups import EngineSetup, Group, QueueSetup
from kvconform.core.space import ServedModel
from kvconform.protocols import NOT_FOR_A_PAIR, Bench, Capability, Engine, Subject
from kvconform.rules import RULES
from kvconform.sim import process_ids
from kvconform.sim.device import SimSession
from kvconform_adapters.tap import tap
from kvconform_adapters.vllm import compat, platform, served
from kvconform_adapters.vllm.choice_of_worker import describe_engine, load_worker
from kvconform_adapters.vllm.config import model_config, vllm_config
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.engine_group import Replicas
from kvconform_adapters.vllm.file_store import folder_of
from kvconform_adapters.vllm.pair import PrefillDecode
from kvconform_adapters.vllm.pair.proxy import Conventions
from kvconform_adapters.vllm.profiles import LEASE_SECONDS, Extra, Profile
from kvconform_adapters.vllm.served import flags
from kvconform_adapters.vllm.transfer_config import (
    DECODE_ENGINE,
    EXTRA,
    TransferConfig,
    own_packages,
)
from kvconform_adapters.vllm.worker import Placement, options_of_this_release

_MOVED = (
    "the connector overwrites what is at {}, so a temporary folder takes its place unless the "
    "settings say scratch_store = true"
)


def connector_subject(
    name: str,
    given: dict[str, Any],
    version: str,
    profile: Callable[[Extra], Profile] | None = None,
) -> Subject:
    compat.prepare()
    model_config(EngineSetup())  # its imports are better done outside an example
    platform.offer_triton(True)
    load_general_plugins()  # one may register the connector
    given = {"kv_connector": name} | given
    of_the_decoder = given.pop(DECODE_ENGINE, None)
    connector = TransferConfig(given, profile)
    decoder = TransferConfig(of_the_decoder, None) if of_the_decoder else connector
    parts = list(dict.fromkeys([*connector, *decoder]))
    platform.claim_rocm()
    capabilities = connector.capabilities() & decoder.capabilities()
    if of_the_decoder:
        capabilities = capabilities - NOT_FOR_A_PAIR | {"prefill-decode"}
    options: dict[str, Sequence[Any]] = dict.fromkeys(options_of_this_release(), (False, True))
    for part in parts:
        options |= part.options()
    keeps_state = any(part.profile.keeps_state for part in parts)
    foreign = list(dict.fromkeys(connector.modules_outside_vllm() + decoder.modules_outside_vllm()))
    if own_packages(foreign):
        capabilities.add("thread-switches")
    if keeps_state:  # and so is probed
        capabilities.add("multimodal")

    def one_engine(
        bench: Bench, setup: EngineSetup, role: str | None, placement: Placement
    ) -> VllmEngine:
        own = decoder if role == "kv_consumer" else connector
        patterns = (part.profile.object_files(setup) for part in parts)
        pattern = next(filter(None, patterns), None)
        transfer = own.config_for(setup, bench.subject.scratch_store)
        transfer = environment.fill(
            transfer, lambda tmp: folder_of(bench, setup.page_bytes, pattern)
        )
        transfer |= {"kv_role": role} if role else {}
        transfer[EXTRA] |= size(setup) if (size := bench.subject.host_tier_size) else {}
        config = vllm_config(setup, transfer, "hybrid" in capabilities, bench.device.torch_device)
        if placement.has_another_model and setup.second_engine == "model":
            config.model_config.model += "/another"
            config.model_config.served_model_name = config.model_config.model
        with contextlib.ExitStack() as scope:
            for stand_ins in dict.fromkeys(part.profile.stand_ins for part in parts):
                scope.enter_context(stand_ins(bench) if stand_ins else contextlib.nullcontext())
            # Some connectors pass what they know between their roles as statistics.
            engine = VllmEngine(config, setup, bench, placement, collects_stats=keeps_state)
        if at_shutdown := own.profile.at_shutdown:
            for each in engine.connectors:
                tap(each, "shutdown", at_shutdown)
        return engine

    def engine(setup: EngineSetup, bench: Bench) -> Engine:
        make = functools.partial(one_engine, bench)
        if setup.thread_switches and isinstance(bench.device, SimSession):
            bench.device.switch_threads(setup.thread_switches)
        if "prefill-decode" in bench.subject.capabilities:
            leases = [part.extra.get("kv_lease_duration", 0) for part in parts]
            finders = filter(None, (part.profile.where_to_find for part in parts))
            conventions = Conventions(max(leases) or LEASE_SECONDS, next(finders, None))
            return PrefillDecode(make, setup, bench, conventions)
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
        make = pkgutil.resolve_name(connector.profile.queue)
        return make(one_engine(bench, engine_setup, None, Placement()), bench)

    def read_model(config: str, ranks: int) -> ServedModel | str:
        with platform.without_triton():
            from kvconform_adapters.vllm.served import layout

        return served.in_a_fork(layout.of_model, config, ranks, "hybrid" in capabilities)

    has_queue = connector.profile.queue and options.get("blocks_per_chunk", [1])[0] == 1
    return Subject(
        name=f"vllm:{name}",
        engine=engine,
        queue=queue if has_queue else None,
        capabilities=capabilities,
        options=options,
        claims=connector.profile.claims,
        keeps_state=keeps_state,
        load_worker=load_worker,
        describe_engine=describe_engine,
        read_model=read_model,
        as_serve_line=lambda setup: flags.serve_line(
            setup, without_secrets(connector.as_typed(setup))
        ),
        control=lambda: _as_control(reference_subject("", version)),
        answers_for_engine=not foreign,
        modules=foreign,
        engine_modules=("vllm.v1.core.", "vllm.v1.engine.core", "vllm.v1.worker."),
        loaded=list(dict.fromkeys(map(str, parts))),
        notes=[
            *(note for part in parts for note in part.profile.notes),
            *(_MOVED.format(key) for part in parts for key in part.endangered),
        ],
        problems=[problem for part in parts for problem in part.profile.problems],
        losses=[loss for part in parts for loss in part.losses],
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
        EXTRA: {"variant": variant},
    }
    subject = connector_subject(reference_connector.ReferenceConnector.__name__, config, version)
    name = f"vllm:reference:{variant}".removesuffix(":")
    return dataclasses.replace(subject, name=name, claims=tuple(RULES))
