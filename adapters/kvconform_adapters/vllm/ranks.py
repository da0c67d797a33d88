"""An engine's ranks within one process, and the process groups that they see."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from kvconform.core.setups import EngineSetup
from kvconform.sim.libraries import unmodelled
from kvconform.sim.simulation import active, local
from kvconform_adapters.vllm import seams


@dataclass
class World:
    """One engine's ranks."""

    current: ClassVar["World"]
    """The running engine's, which all of vLLM's process groups stand for."""
    setup: EngineSetup
    engine_number: int = 0
    barrier: Callable[[], None] | None = None
    """Only while the ranks start together. After that, each runs a whole call in its turn."""
    messages: defaultdict[tuple[Any, int, int], deque[Any]] = field(
        default_factory=lambda: defaultdict(deque)
    )
    """Those that wait to be received, by channel, sender and receiver."""

    def become(self, rank: int) -> None:
        World.current = self
        if local.simulation:
            task = local.simulation.scheduler.current
            task.rank, task.engine_number = rank, self.engine_number


World.current = World(EngineSetup())


def current_rank() -> int:
    """A thread has the rank of the one that started it."""
    return local.simulation.scheduler.current.rank if local.simulation else 0


def _send(channel: Any, receiver: int, message: Any) -> None:
    World.current.messages[channel, current_rank(), receiver].append(message)


def _receive(channel: Any, sender: int) -> Any:
    if not (waiting := World.current.messages[channel, sender, current_rank()]):
        raise active().refuse("a wait for a rank that has not had its turn yet")
    return waiting.popleft()


@seams.stand_in
class Group:
    def __init__(self, size: Callable[[], int], stride: Callable[[], int] = lambda: 1) -> None:
        self._size, self._stride = size, stride

    @property
    def world_size(self) -> int:
        return self._size()

    @property
    def rank_in_group(self) -> int:
        return current_rank() // self._stride() % self.world_size

    @property
    def ranks(self) -> list[int]:
        stride = self._stride()
        first = current_rank() - self.rank_in_group * stride
        return [first + index * stride for index in range(self.world_size)]

    rank = local_rank = property(lambda self: current_rank())
    first_rank = property(lambda self: self.ranks[0])
    last_rank = property(lambda self: self.ranks[-1])
    is_first_rank = property(lambda self: self.rank == self.first_rank)
    is_last_rank = property(lambda self: self.rank == self.last_rank)
    cpu_group = property(lambda self: self)

    def make_sibling_device_group(self) -> "Group":
        return self

    def prepare_communication_buffer_for_model(self, model: Any) -> None: ...

    def barrier(self) -> None:
        if World.current.barrier and self.world_size > 1:
            World.current.barrier()

    def _from_each(self, senders: Sequence[int], message: Any) -> list[Any]:
        for receiver in self.ranks if self.rank in senders else ():
            _send(self, receiver, message)
        self.barrier()
        return [_receive(self, sender) for sender in senders]

    def broadcast_object(self, obj: Any = None, src: int = 0) -> Any:
        return self._from_each([self.ranks[src]], obj)[0]

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        if self.world_size == 1:
            return tensor
        is_the_sender = src == self.rank_in_group
        sent = self.broadcast_object(tensor.clone() if is_the_sender else None, src)
        return tensor if is_the_sender else tensor.copy_(sent)

    def isend_tensor_dict(self, tensor_dict: dict[str, torch.Tensor]) -> list[Any]:
        """To the next stage. There is no handle to wait for."""
        _send("activations", self.ranks[self.rank_in_group + 1], tensor_dict)
        return []

    def irecv_tensor_dict(self) -> tuple[Any, list[Any], list[Any]]:
        return _receive("activations", self.ranks[self.rank_in_group - 1]), [], []

    def __getattr__(self, name: str) -> Any:
        from vllm.distributed.parallel_state import GroupCoordinator

        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(GroupCoordinator, name, None)):
            raise active().refuse(f"a process group's {name}")
        return unmodelled(f"a process group's {name}")  # which a connector may only pass on


class Unconnected:
    """The first rank's view of a group, for a model that is only built."""

    rank = rank_in_group = local_rank = first_rank = 0
    is_first_rank = True

    def __init__(self, size: int) -> None:
        self.world_size, self.is_last_rank, self.device_communicator = size, size == 1, None
        self.device_group = self.cpu_group = SimpleNamespace(size=lambda: size, rank=lambda: 0)


def _cover_collectives() -> None:
    """vLLM also hands its groups to `torch.distributed`."""

    def broadcast(tensor: Any, src: int, group: Group) -> None:
        group.broadcast(tensor, group.ranks.index(src))

    def all_gather_object(gathered: list[Any], obj: Any, group: Group) -> None:
        gathered[:] = group._from_each(group.ranks, obj)

    def cover(ours: Callable[..., None]) -> None:
        theirs = getattr(torch.distributed, ours.__name__)

        def collective(*args: Any, **kwargs: Any) -> Any:
            is_ours = any(isinstance(value, Group) for value in (*args, *kwargs.values()))
            return (ours if is_ours else theirs)(*args, **kwargs)

        setattr(torch.distributed, ours.__name__, collective)

    cover(broadcast)
    cover(all_gather_object)


def parallel_state() -> Any:
    from vllm.distributed.parallel_state import GroupCoordinator

    return seams.module_of(GroupCoordinator)


def install() -> None:
    def setup() -> EngineSetup:
        return World.current.setup

    seams.patch(
        parallel_state(),
        _WORLD=Group(lambda: setup().workers),
        _TP=Group(lambda: setup().ranks),
        _DCP=Group(lambda: setup().shards),
        _PP=Group(lambda: setup().stages, stride=lambda: setup().ranks),
        _PCP=Group(lambda: 1),
        in_the_same_node_as=lambda *args, **kwargs: [True] * setup().workers,
    )
    _cover_collectives()


def start_together(
    world: World, enter: Sequence[Callable[[], None]], start: Sequence[Callable[[], object]]
) -> None:
    """Run each rank's `start` in turn, up to its next barrier, until all have ended.

    What vLLM keeps per process is switched by `enter`, so only one of them may run at a time.
    """
    turns, back = [threading.Semaphore(0) for _ in start], threading.Semaphore(0)
    unfinished, errors = list(range(len(start))), list[Exception]()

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

    world.barrier = barrier
    try:
        for rank in unfinished:
            threading.Thread(target=run, args=[rank], name=f"rank {rank}", daemon=True).start()
        while unfinished:
            for rank in list(unfinished):
                turns[rank].release()
                back.acquire()
    finally:
        world.barrier = None
    if errors:
        raise errors[0]
