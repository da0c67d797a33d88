"""Two engines in one process, which the driver takes for one."""

from collections.abc import Callable, Collection

from kvconform.core.setups import EngineSetup
from kvconform.protocols import Output, Prompt
from kvconform.trace import Census
from kvconform_adapters.vllm.engine import VllmEngine, census_of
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

    def census(self) -> Census:
        return census_of([each for engine in self.engines for each in engine.connectors])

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
        second, has_another_model = setup, setup.second_engine in ("model", "dtype")
        if setup.second_engine == "dtype":
            other = "bfloat16" if setup.dtype == "float16" else "float16"
            second = setup.model_copy(update={"dtype": other})
        elif setup.second_engine == "parallelism":
            second = setup.on_one_rank
        tp_ratio = second.kv_heads // setup.kv_heads
        beside_it = Placement(setup.workers, setup.device_blocks, tp_ratio, has_another_model)
        self.engines = [make(setup, None, Placement()), make(second, None, beside_it)]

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
