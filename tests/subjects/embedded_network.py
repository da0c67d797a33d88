"""The embedded network without an engine, for the scripts that compare it with real libraries."""

import contextlib

from kvconform.protocols import Bench
from kvconform.trace import Trace
from kvconform_adapters.vllm.network import Network


@contextlib.contextmanager
def on_the_simulator(interpreter):
    session = interpreter.device.session(trace := Trace(), ())
    with session.running():
        yield Network(Bench(session, trace, None, True)), session.torch_device
    session.close()
