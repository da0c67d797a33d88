"""Two engines in one process, which the driver takes for one."""

from collections.abc import Callable, Collection

from kvconform.core.setups import EngineSetup
from kvconform.protocols import Output, Prompt
from kvconform_adapters.vllm.engine import VllmEngine
from kvconform_adapters.vllm.worker import Placement

EngineMaker = Callable[[EngineSetup, str | None, Placement], VllmEngine]
"""Takes a set-up, a `kv_role` in place of the config's, and the engine's place."""


class EngineGroup:
    engines: list[VllmEngine]

    @property
    def can_sleep(self) -> bool:
        return all(engine.can_sleep for engine in self.engines)

    def reset(self, external: bool, running: bool) -> bool:
        succeeded = [engine.reset(external, running) for engine in self.engines]
        return all(succeeded)

    def set_paused(self, paused: bool) -> None:
        for engine in self.engines:
            engine.set_paused(paused)

    def synchronize(self) -> None:
        for engine in self.engines:
            engine.synchronize()

    def set_asleep(self, asleep: bool) -> None:
        for engine in self.engines:
            engine.set_asleep(asleep)

    def has_work(self) -> bool:
        return any(engine.has_work() for engine in self.engines)

    def requests(self) -> Collection[str]:
        return [name for engine in self.engines for name in engine.requests()]

    def used_blocks(self) -> Collection[int]:
        return [block for engine in self.engines for block in engine.used_blocks()]

    def shutdown(self) -> None:
        for engine in reversed(self.engines):
            engine.shutdown()


class Replicas(EngineGroup):
    """Each serves its own requests, and only the connector's store joins them."""

    def __init__(self, make: EngineMaker, setup: EngineSetup) -> None:
        places = (
            Placement(n * setup.workers, n * setup.device_blocks) for n in range(setup.engines)
        )
        self.engines = [make(setup, None, placement) for placement in places]

    def submit(self, prompt: Prompt) -> None:
        self.engines[prompt.engine].submit(prompt)

    def append(self, prompt: Prompt) -> None:
        self.engines[prompt.engine].append(prompt)

    def step(self, aborting: str | None = None) -> list[Output]:
        return [
            out for engine in self.engines if engine.has_work() for out in engine.step(aborting)
        ]

    def abort(self, request: str, error: bool) -> None:
        for engine in self.engines:
            engine.abort(request, error)
