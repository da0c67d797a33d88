"""What lies beneath Mooncake's connectors: the store's client, the transfer engine, and sockets."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from kvconform.config.environment import variables_set_by_user
from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.device import SimSession
from kvconform.sim.libraries import Library
from kvconform_adapters.vllm.mooncake import store, transfer_engine
from kvconform_adapters.vllm.network import Network, http, zmq_sockets
from kvconform_adapters.vllm.network.event_loop import EventLoop

source.look_through(store.__name__)
source.look_through(transfer_engine.__name__)


_CONFIG_VARIABLE = "MOONCAKE_CONFIG_PATH"
# vLLM's eight minutes, twice in a row, would outlast the time after which a stall is a hang.
_TIMEOUT_VARIABLE, _TIMEOUT_SECONDS = "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", 30


def has_real_store() -> bool:
    """A variable that merely happens to be set may name a store in service, which the search's
    external resets would empty."""
    return _CONFIG_VARIABLE in variables_set_by_user()


@contextlib.contextmanager
def lookup_channel(bench: Bench) -> Iterator[None]:
    """The connector's two roles talk in the simulator's own time."""
    with contextlib.ExitStack() as scope:
        if isinstance(bench.device, SimSession):
            network = Network.of(bench, "Mooncake's lookup channel")
            scope.enter_context(zmq_sockets.on_a_new_host(bench, network))
        yield


def _provide(module: str, **classes: Any) -> None:
    """As a module of the package `mooncake`, beside any other that is embedded."""
    if not isinstance(package := sys.modules.get("mooncake"), Library):
        package = sys.modules["mooncake"] = Library("mooncake")
    sys.modules[f"mooncake.{module}"] = library = Library(f"mooncake.{module}", **classes)
    setattr(package, module, library)


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """A connector that is built in this scope gets the example's store, and opens no connection."""
    network = Network.of(bench, "Mooncake's embedded store")
    if "mooncake" not in bench.kept:
        bench.kept["mooncake"] = store.Cluster(network)
        bench.stores.append(bench.kept["mooncake"].faults)
    client = functools.partial(store.Client, bench.kept["mooncake"])
    _provide("store", MooncakeDistributedStore=client, ReplicateConfig=store.ReplicateConfig)
    settings = {_CONFIG_VARIABLE: str(Path(__file__).with_name("config.json"))}
    with mock.patch.dict(os.environ, settings), lookup_channel(bench):
        yield


@contextlib.contextmanager
def with_a_transfer_engine(bench: Bench) -> Iterator[None]:
    """For `MooncakeConnector`, which has nothing to do with the store."""
    network = Network.of(bench, "Mooncake's embedded transfer engine")
    if "mooncake segments" not in bench.kept:
        bench.kept["mooncake segments"] = segments = transfer_engine.Segments(network)
        engine = functools.partial(transfer_engine.TransferEngine, segments)
        _provide("engine", TransferEngine=engine)
        for module in list(sys.modules.values()):  # older releases bind it as they are imported
            if getattr(module, "__name__", "").endswith(".mooncake_connector"):
                bench.cleanup.enter_context(mock.patch.dict(vars(module), TransferEngine=engine))
        # For the whole example, since its threads connect, and read the timeout, when they need to.
        timeout = os.environ.get(_TIMEOUT_VARIABLE, str(_TIMEOUT_SECONDS))
        for patch in (
            mock.patch.dict(os.environ, {_TIMEOUT_VARIABLE: timeout}),
            mock.patch.object(asyncio, "new_event_loop", functools.partial(EventLoop, network)),
            zmq_sockets.on_a_new_host(bench, network),
            http.embedded(network),
        ):
            bench.cleanup.enter_context(patch)
    yield


def where_to_find(prefill_config: Any) -> dict[str, Any]:
    """What vLLM's proxy for `MooncakeConnector` tells the decode engine."""
    from vllm import envs

    return {
        "remote_engine_id": prefill_config.kv_transfer_config.engine_id,
        "remote_bootstrap_addr": f"http://127.0.0.1:{envs.VLLM_MOONCAKE_BOOTSTRAP_PORT}",
    }
