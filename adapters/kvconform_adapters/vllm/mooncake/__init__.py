"""What lies beneath `MooncakeStoreConnector`: the store's client library and two sockets."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import zmq

from kvconform import source
from kvconform.protocols import Bench
from kvconform.sim.device import SimSession
from kvconform.sim.libraries import Library
from kvconform_adapters.vllm.mooncake import sockets, store

source.look_through(store.__name__)
source.look_through(sockets.__name__)


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """A connector that is built in this scope gets an empty store, and opens no connection."""
    if not isinstance(bench.device, SimSession):
        raise bench.device.refuse("Mooncake's store on a real device")
    client = Library(
        "mooncake.store",
        MooncakeDistributedStore=store.EmbeddedStore,
        ReplicateConfig=store.ReplicateConfig,
    )
    sys.modules.update({"mooncake": Library("mooncake", store=client), "mooncake.store": client})
    settings = {"MOONCAKE_CONFIG_PATH": str(Path(__file__).with_name("config.json"))}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(zmq, "Context", sockets.Network()),
    ):
        yield
