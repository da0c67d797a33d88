"""What lies beneath `NixlConnector`: the transfer library and the handshake's sockets."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from unittest import mock

import zmq
from vllm.model_executor.layers.mamba import mamba_utils

from kvconform.core import source
from kvconform.protocols import Bench
from kvconform.sim.device import SimSession
from kvconform_adapters.vllm import zmq_sockets
from kvconform_adapters.vllm.nixl import agent

source.look_through(agent.__name__)
_PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl."


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """Connectors that are built in this scope reach each other, and open no connection."""
    if not isinstance(bench.device, SimSession):
        raise bench.device.refuse("NIXL's embedded transport on a real device")
    if "nixl" not in bench.kept:
        # For the whole example, since a handshake opens its socket when it is first needed.
        bench.kept["nixl"] = fabric = agent.Fabric()
        bench.links.append(fabric.set_up)
        bench.cleanup.enter_context(mock.patch.object(zmq, "Context", zmq_sockets.Network()))
        # vLLM has bound the library's class by now, to None if it is not installed.
        for name, module in list(sys.modules.items()):
            if name.startswith(_PACKAGE) and hasattr(module, "NixlWrapper"):
                wrapper = functools.partial(agent.Agent, fabric)
                bench.cleanup.enter_context(mock.patch.object(module, "NixlWrapper", wrapper))
    port = 5600 + len(bench.kept["nixl"].agents)
    # The connector asks for this layout of states. The simulated model has no other.
    settings = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    with mock.patch.dict(os.environ, settings):
        if layout := getattr(mamba_utils, "get_conv_state_layout", None):
            layout.cache_clear()  # another connector's engine may have read it in this process
        yield
