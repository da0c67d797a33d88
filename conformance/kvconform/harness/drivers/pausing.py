"""Pauses an engine and puts it to sleep, in the order in which vLLM's server does."""

from collections.abc import Callable
from typing import cast

from kvconform.cases.actions import Pause, Reset, Sleep
from kvconform.protocols import Engine, PausableEngine


class Pausing:
    """From a `pause` or a `sleep` until its `resume`."""

    def __init__(self, engine: Engine, action: Pause, reset: Callable[[Reset], bool]) -> None:
        self._has_work, self._engine = engine.has_work, cast(PausableEngine, engine)
        self._action, self._reset = action, reset
        self.is_complete = self._is_asleep = False
        self._engine.set_paused(True)

    def complete_if_idle(self) -> None:
        if self.is_complete or self._has_work():
            return
        self.is_complete = True
        self._engine.synchronize()
        # vLLM stays awake if it cannot reset, as while a load or a session has blocks.
        if isinstance(sleep := self._action, Sleep) and self._reset(sleep.plainer):
            self._is_asleep = True
            self._engine.set_asleep(True)

    def end(self) -> None:
        if self._is_asleep:
            self._engine.set_asleep(False)
        self._engine.set_paused(False)
