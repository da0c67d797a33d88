"""What lies beneath `NixlConnector`: the transfer library and the handshake's sockets."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

from kvconform.core import source
from kvconform.core.errors import MissingName
from kvconform.protocols import Bench
from kvconform_adapters.vllm import seams
from kvconform_adapters.vllm.network import Network, zmq_sockets
from kvconform_adapters.vllm.nixl import agent

source.look_through(agent.__name__)


def _users_of_the_library() -> list[tuple[ModuleType, str]]:
    """The connector's modules have bound the library's class by now, to None if it is missing."""
    names = {"NixlWrapper", seams.new_spelling("NixlWrapper")}
    modules = [module for name, module in list(sys.modules.items()) if ".kv_transfer." in name]
    if not (users := [(module, name) for module in modules for name in names & {*vars(module)}]):
        raise MissingName("NixlWrapper")
    return users


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """Connectors that are built in this scope reach each other, and open no connection."""
    network = Network.of(bench, "NIXL's embedded transport")
    if "nixl" not in bench.kept:
        # For the whole example, since a handshake opens its socket when it is first needed.
        bench.kept["nixl"] = fabric = agent.Fabric(network)
        bench.cleanup.enter_context(zmq_sockets.on_a_new_host(bench, network))
        wrapper = functools.partial(agent.Agent, fabric)
        for module, name in _users_of_the_library():
            bench.cleanup.enter_context(mock.patch.object(module, name, wrapper))
    port = 5600 + len(bench.kept["nixl"].agents)
    # The connector asks for this layout of states. The simulated model has no other.
    settings = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    with mock.patch.dict(os.environ, settings):
        get_conv_state_layout.cache_clear()  # another connector's engine may have read it
        yield
