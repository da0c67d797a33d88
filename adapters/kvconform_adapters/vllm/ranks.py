"""An engine's ranks within one process, and the process groups that they see."""

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from kvconform.core.setups import EngineSetup
from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import active, local


class World:
    """The running engine's, which all of vLLM's process groups stand for."""

    setup = EngineSetup()
    barrier: Callable[[], None] | None = None


def current_rank() -> int:
    """A thread has the rank of the one that started it."""
    return local.simulation.scheduler.current.rank if local.simulation else 0


def become(rank: int, setup: EngineSetup, engine_number: int = 0) -> None:
    World.setup = setup
    if local.simulation:
        task = local.simulation.scheduler.current
        task.rank, task.engine_number = rank, engine_number


class Group:
    first_rank = 0
    cpu_group = None

    def __init__(self, size: Callable[[], int], stride: Callable[[], int] = lambda: 1) -> None:
        self._size, self._stride = size, stride

    @property
    def world_size(self) -> int:
        return self._size()

    @property
    def rank_in_group(self) -> int:
        return current_rank() // self._stride() % self.world_size

    rank = local_rank = property(lambda self: current_rank())
    ranks = property(lambda self: list(range(self.world_size)))
    last_rank = property(lambda self: self.world_size - 1)
    is_first_rank = property(lambda self: self.rank_in_group == 0)
    is_last_rank = property(lambda self: self.rank_in_group == self.last_rank)

    def barrier(self) -> None:
        if World.barrier and self.world_size > 1:
            World.barrier()

    def broadcast_object(self, obj: Any = None, src: int = 0) -> Any:
        if self.world_size > 1:
            raise active().refuse("a broadcast between ranks")
        return obj

    broadcast = broadcast_object

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(_real_class(), name, None)):
            raise active().refuse(f"a process group's {name}")
        return unmodelled(f"a process group's {name}")  # which a connector may only pass on


class Alone:
    """A group of one, for a model that is only built."""

    world_size, rank, rank_in_group, local_rank = 1, 0, 0, 0
    device_group = property(lambda self: SimpleNamespace(size=lambda: 1, rank=lambda: 0))


def _real_class() -> Any:
    from vllm.distributed.parallel_state import GroupCoordinator

    return GroupCoordinator


def install() -> None:
    from vllm.distributed import parallel_state

    vars(parallel_state).update(
        _WORLD=Group(lambda: World.setup.workers),
        _TP=Group(lambda: World.setup.ranks),
        _DCP=Group(lambda: World.setup.shards),
        _PP=Group(lambda: World.setup.stages, stride=lambda: World.setup.ranks),
        _PCP=Group(lambda: 1),
    )
    parallel_state.in_the_same_node_as = lambda *args, **kwargs: [True] * World.setup.workers


def start_together(
    enter: Sequence[Callable[[], None]], start: Sequence[Callable[[], None]]
) -> None:
    """Run each rank's `start` in turn, up to its next barrier, until all have ended.

    What vLLM keeps per process is switched by `enter`, so only one of them may run at a time.
    """
    turns, back = [threading.Semaphore(0) for _ in start], threading.Semaphore(0)
    unfinished, errors = list(range(len(start))), []

    def barrier() -> None:
        rank = current_rank()
        back.release()
        turns[rank].acquire()
        enter[rank]()

    def run(rank: int) -> None:
        turns[rank].acquire()
        try:
            enter[rank]()
            start[rank]()
        except Exception as error:
            errors.append(error)
        unfinished.remove(rank)
        back.release()

    World.barrier = barrier
    try:
        for rank in unfinished:
            threading.Thread(target=run, args=[rank], name=f"rank {rank}", daemon=True).start()
        while unfinished:
            for rank in list(unfinished):
                turns[rank].release()
                back.acquire()
    finally:
        World.barrier = None
    if errors:
        raise errors[0]
