"""What lies beneath `MooncakeStoreConnector`: the store's client library and two sockets."""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import zmq

from kvconform.config.environment import variables_set_by_user
from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.device import SimSession
from kvconform.sim.libraries import Library
from kvconform_adapters.vllm import zmq_sockets
from kvconform_adapters.vllm.mooncake import store

source.look_through(store.__name__)


_CONFIG_VARIABLE = "MOONCAKE_CONFIG_PATH"


def has_real_store() -> bool:
    """A variable that merely happens to be set may name a store in service, which the search's
    external resets would empty."""
    return _CONFIG_VARIABLE in variables_set_by_user()


@contextlib.contextmanager
def lookup_channel(bench: Bench) -> Iterator[None]:
    """The connector's two roles talk in the simulator's own time."""
    simulated = isinstance(bench.device, SimSession)
    with mock.patch.object(
        zmq, "Context", zmq_sockets.Network(bench) if simulated else zmq.Context
    ):
        yield


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """A connector that is built in this scope gets an empty store, and opens no connection."""
    if not isinstance(bench.device, SimSession):
        raise bench.device.refuse("Mooncake's embedded store on a real device")
    if "mooncake" not in bench.kept:
        bench.kept["mooncake"] = store.Cluster()
        bench.stores.append(bench.kept["mooncake"].faults)
    client = Library(
        "mooncake.store",
        MooncakeDistributedStore=functools.partial(store.Client, bench.kept["mooncake"]),
        ReplicateConfig=store.ReplicateConfig,
    )
    sys.modules.update({"mooncake": Library("mooncake", store=client), "mooncake.store": client})
    settings = {_CONFIG_VARIABLE: str(Path(__file__).with_name("config.json"))}
    with mock.patch.dict(os.environ, settings), lookup_channel(bench):
        yield


@contextlib.contextmanager
def needing_the_transfer_engine(bench: Bench) -> Iterator[None]:
    """For `MooncakeConnector`, which has nothing to do with the store."""
    if not any(each.name.startswith("mooncake") for each in importlib.metadata.distributions()):
        raise bench.device.refuse(
            "Mooncake's transfer engine, which MooncakeConnector needs between a prefill and a "
            "decode engine"
        )
    yield
