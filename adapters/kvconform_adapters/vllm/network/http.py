"""Uvicorn's server and HTTPX's asynchronous client over the embedded network. The application
between them is the connector's own."""

import contextlib
import functools
import socket
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvconform.core import source
from kvconform_adapters.vllm.network import Network, event_loop

source.look_through(__name__)


class _Server:
    def __init__(self, network: Network, applications: dict[int, Any], config: Any) -> None:
        self._network, self._applications, self._config = network, applications, config
        self.started = self.should_exit = False

    def run(self, sockets: Any = None) -> None:
        self._applications[self._config.port], self.started = self._config.app, True
        self._network.wait(lambda: self.should_exit, None)
        del self._applications[self._config.port]


def _client_class(httpx: Any, network: Network, applications: dict[int, Any]) -> Any:
    class Transport(httpx.AsyncBaseTransport):  # type: ignore[misc]
        async def handle_async_request(self, request: Any) -> Any:
            exchange, application = network.exchange(), applications.get(request.url.port)
            if exchange.mishap == "refused" or not (application and network.faults.is_up):
                raise httpx.ConnectError("connection refused", request=request)

            def is_answered() -> bool:
                return not exchange.has_failed and network.has_arrived(exchange)

            seconds = request.extensions["timeout"]["read"] or float("inf")
            if not await event_loop.until(is_answered, seconds):
                raise httpx.ReadTimeout("timed out", request=request)
            return await httpx.ASGITransport(application).handle_async_request(request)

    return functools.partial(httpx.AsyncClient, transport=Transport())


def _listener(address: tuple[str, int], **options: Any) -> Any:
    return SimpleNamespace(getsockname=lambda: address, fileno=lambda: 0, close=lambda: None)


@contextlib.contextmanager
def embedded(network: Network) -> Iterator[None]:
    """No server of this scope listens on a real port."""
    import uvicorn

    applications: dict[int, Any] = {}
    server = functools.partial(_Server, network, applications)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(uvicorn, Config=SimpleNamespace, Server=server))
        patches.enter_context(mock.patch.object(socket, "create_server", _listener))
        for httpx in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
            client = _client_class(httpx, network, applications)
            patches.enter_context(mock.patch.object(httpx, "AsyncClient", client))
        yield
