"""An asyncio event loop that waits on the embedded network, in the simulator's own time. The usual
one waits on real descriptors, so an example would be slow and would not repeat."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

from kvconform.core import source
from kvconform.sim.scheduler import Killed
from kvconform_adapters.vllm.network import Network

source.look_through(__name__)

_ROUNDS_OF_CANCELLING = 8


class EventLoop(asyncio.BaseEventLoop):
    """It is its own selector, and has no sockets or subprocesses."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network, self._selector, self._was_woken = network, self, False
        self.awaited: dict[asyncio.Future[bool], Callable[[], bool]] = {}

    def run_forever(self) -> None:
        try:
            super().run_forever()
        except Killed:
            # The garbage collector would close its coroutines later, and one that catches every
            # error would then spin for ever.
            for _ in range(_ROUNDS_OF_CANCELLING):
                for task in asyncio.all_tasks(self):
                    task.cancel()
                self.stop()
                super().run_forever()
            raise

    def _write_to_self(self) -> None:
        self._was_woken = True

    def _ready_futures(self) -> list[asyncio.Future[bool]]:
        return [future for future, is_ready in self.awaited.items() if is_ready()]

    def select(self, timeout: float | None) -> list[asyncio.Future[bool]]:
        if timeout != 0:
            self._network.wait(lambda: self._was_woken or bool(self._ready_futures()), timeout)
        self._was_woken = False
        return self._ready_futures()

    def _process_events(self, futures: list[asyncio.Future[bool]]) -> None:
        for future in futures:
            _resolve(future, True)


def _resolve(future: asyncio.Future[bool], result: bool) -> None:
    if not future.done():
        future.set_result(result)


async def until(is_ready: Callable[[], bool], seconds: float = math.inf) -> bool:
    """Says whether `is_ready()` came true in time."""
    loop: Any = asyncio.get_running_loop()
    future: asyncio.Future[bool] = loop.create_future()
    loop.awaited[future] = is_ready
    timer = None if seconds == math.inf else loop.call_later(seconds, _resolve, future, False)
    try:
        return await future
    finally:
        del loop.awaited[future]
        if timer:
            timer.cancel()
