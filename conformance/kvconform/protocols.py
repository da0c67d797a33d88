"""What a subject and a device must offer. docs/subjects.md shows how to implement them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from kvconform.core.features import FEATURES, Trait, capabilities_with
from kvconform.core.losses import Loss
from kvconform.core.space import ServedModel, Space

if TYPE_CHECKING:
    import torch

    from kvconform.core.setups import EngineSetup, QueueSetup, RingSetup
    from kvconform.model import Model
    from kvconform.rules.checker import Checker
    from kvconform.sim.io_faults import IoFaults
    from kvconform.sim.streams import StreamQueue
    from kvconform.trace import Census, LiveThread, Operation, Role, Trace

WorkerKind = Literal["real", "fast"]
"""`real` is vLLM's own worker wherever one can run, and `fast` is the imitation of it."""
Side = Literal["prefill", "decode"]
Mishap = Literal["refused", "lost", "late"]
Capability = str
CAPABILITIES = (
    # `prefill-decode` is a pair of engines, the first of which lends its blocks under a lease.
    *dict.fromkeys(feature.capability for feature in FEATURES.values() if feature.capability),
    "external-reset",  # a reset of the external cache empties it
    "load-failure",  # recovers when the device refuses an asynchronous load
    "sync-load-failure",  # and a synchronous one
    "streaming",  # its engine is a `StreamingEngine`
    "pause",  # its engine is a `PausableEngine`
    "kill",  # all that outlives its process is in the example's folder or in /dev/shm
    "census",  # its engine is a `CountedEngine`
    "processed-weights",  # its ring lets each module's `quant_method` process the loaded weights
    "storage-formats",  # which may cast them to an NPU's own format
    "failed-forward",  # its ring is meant to go on after a forward pass has raised
    "weight-reload",  # its ring is a `Ring`, whose weights can be loaded again
    "graphs",  # and whose passes can be captured in a CUDA graph
    "uva",  # its ring reads the weights in host memory, unless a set-up says `without_uva`
    "host-tier",  # copies whole blocks to a tier that `host_blocks` and `blocks_per_chunk` describe
)
NOT_FOR_A_PAIR = frozenset({*capabilities_with(Trait.NOT_FOR_A_PAIR), "streaming", "pause", "kill"})


class Prompt(NamedTuple):
    request: str
    tokens: list[int]
    max_tokens: int
    priority: int
    salt: str | None
    adapter: str | None
    skips_cache: bool
    stop_token: int | None
    """If given, it is the last of the `max_tokens`, and the engine need not be told of those."""
    image: str | None = None
    engine: int = 0
    streams: bool = False


class Output(NamedTuple):
    request: str
    new_tokens: Sequence[int]
    finished: bool


class Engine(Protocol):
    """A scheduler and a worker with a connector between them, running `Bench.model`."""

    def submit(self, prompt: Prompt) -> None: ...

    def step(self, aborting: str | None = None) -> Sequence[Output]:
        """Run one iteration. The abort of `aborting` arrives while the model runs."""

    def abort(self, request: str, error: bool) -> None: ...

    def reset(self, external: bool, running: bool) -> bool:
        """Reset the prefix cache and say whether that succeeded."""

    def has_work(self) -> bool: ...

    def requests(self) -> Collection[str]:
        """The requests that the scheduler still keeps, finished or not."""

    def used_blocks(self) -> Collection[int]: ...

    def shutdown(self) -> None: ...


class CountedEngine(Engine, Protocol):
    def census(self) -> Census:
        """Of what its connector holds, as `harness.census.take` counts it."""


class StreamingEngine(Engine, Protocol):
    def append(self, prompt: Prompt) -> None:
        """Give a session that waits more tokens, which take the place of its last output."""


class PausableEngine(Engine, Protocol):
    @property
    def can_sleep(self) -> bool: ...

    def set_paused(self, paused: bool) -> None:
        """While it is paused, it schedules no request, but steps for its connector's sake."""

    def synchronize(self) -> None: ...

    def set_asleep(self, asleep: bool) -> None:
        """Give up the KV cache's memory, or get it back without its contents."""


class PairOfEngines(Engine, Protocol):
    stalled: Side | None
    """The one that takes no steps."""

    def retry(self, request: str, keeps_first: bool) -> None:
        """Have the proxy send it again, and abort the first attempt unless `keeps_first`."""


class CopyQueue(Protocol):
    """Copies blocks between `kv_caches` and host slots in the background."""

    @property
    def kv_caches(self) -> Sequence[torch.Tensor]:
        """One device tensor for each layer, whose first dimension is the block."""

    def store(self, job: int, blocks: list[int], slots: list[int]) -> None:
        """Copy what the work now on the current stream leaves in `blocks`."""

    def load(self, job: int, slots: list[int], blocks: list[int]) -> None: ...

    def poll(self) -> Collection[int]:
        """The jobs that have completed since the last call."""

    def flush(self) -> None: ...

    def shutdown(self) -> None: ...


class Ring(list[Callable[["torch.Tensor"], Any]]):
    """What to call for one forward pass, with the further calls that vLLM makes of an offloader."""

    load_weights: Callable[[torch.nn.Module, str, torch.Tensor], None]
    """Gives one of a module's parameters new values."""
    before_a_graph: Callable[[], None]
    """Called before a capture, and before each replay."""
    after_the_captured_pass: Callable[[], None]


RingFactory = Callable[
    ["RingSetup", "list[torch.nn.Module]", "Bench"], "Sequence[Callable[[torch.Tensor], Any]]"
]
"""Offloads the modules' weights and returns what to call, in order, for one forward pass."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The code under test. Each factory is called once per example, and unlocks its suites."""

    name: str
    engine: Callable[[EngineSetup, Bench], Engine] | None = None
    queue: Callable[[QueueSetup, Bench], CopyQueue] | None = None
    ring: RingFactory | None = None
    capabilities: Collection[Capability] = ()
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The connector options among the set-up keys: the values to try, the default first."""
    claims: Collection[str] = ()
    """The rules on waste and delay whose breach fails this subject instead of warning."""
    checks: Sequence[type[Checker]] = ()
    """Rules of the user's own."""
    keeps_state: bool = False
    """Whether anything of one example may outlive it. Each then gets prompts of its own."""
    is_lossy: bool = False
    """Whether its store may round the KV."""
    host_tier_size: Callable[[EngineSetup], dict[str, int]] | None = None
    """The extra config that sizes a host tier which the settings declare."""
    space: Space = field(default_factory=Space)
    reset: Callable[[], None] | None = None
    """Called before each example."""
    read_model: Callable[[str, int], ServedModel | str] | None = None
    """Takes a `config.json` or a Hugging Face name, and the number of tensor-parallel ranks. It
    returns a string to say why the model is not modelled."""
    as_serve_line: Callable[[EngineSetup], str] | None = None
    """The `vllm serve` command that has a set-up's features."""
    fail_loads: Callable[[bool], None] | None = None
    """Turns failing loads on and off, for a subject whose faults the device cannot inject."""
    load_worker: Callable[[WorkerKind, bool], object] | None = None
    """For a connector in vLLM's engine. Given `Bench.worker` and whether the device is simulated,
    it imports the worker ahead of the first example."""
    describe_engine: Callable[[WorkerKind, bool], dict[str, str]] | None = None
    """Given the same, it says which of vLLM's own parts run, for the evidence of a hardware run."""
    control: Callable[[], Subject] | None = None
    """The same engine with a correct connector."""
    answers_for_engine: bool = True
    """If not, a finding that the reference connector shares is only a warning."""
    loaded: Sequence[str] = ()
    """The classes that were really loaded."""
    modules: Sequence[str] = ()
    """The modules of the user's own that it was loaded from."""
    engine_modules: Sequence[str] = ()
    """The beginnings of the names of the engine's modules whose changed lines steer a search."""
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()
    """Why its config would not work in production. They fail `doctor`, and are notes in a run."""
    unmodelled: Sequence[str] = ()
    """What the settings ask for and kvconform cannot do. Each makes a run inconclusive."""
    has_untried_ranks: bool = False
    """Whether a deployment gives it several ranks, although it may need a process for each."""
    scratch_store: bool = False
    """Whether the settings say that its store may be emptied and overwritten."""
    withheld: Mapping[str, str] = field(default_factory=dict)
    """The faults that are left out to spare its store, each with the reason."""
    losses: Sequence[Loss] = ()
    """The features for which its adapter has found a name of vLLM's missing."""
    vllm_version: str | None = None
    newest_tested: str | None = None
    """For a subject that runs vLLM's code: the newest release that its adapter is tested with."""

    def as_a_pair(self) -> Subject:
        capabilities: set[Capability] = {*self.capabilities, "prefill-decode"}
        return replace(self, capabilities=capabilities - NOT_FOR_A_PAIR)


class Mismatch(NamedTuple):
    run: int
    """The index of the first run that differed."""
    found: bytes
    last_writer: Operation | None


Run = tuple[int, bytes]
"""A device address and the bytes that belong there."""


class DeviceSession(Protocol):
    """A device for the length of one example. Kernels go to the current stream and never block."""

    @property
    def torch_device(self) -> torch.device: ...

    def running(self) -> AbstractContextManager[None]:
        """The scope in which the subject's code may run."""

    def refuse(self, call: str) -> Exception:
        """Make the run inconclusive, and return the error to raise in place of `call`."""

    def expose(self, tensor: torch.Tensor) -> None:
        """Say that kernels will be given addresses within this tensor."""

    def write(self, label: str, runs: Sequence[Run]) -> None: ...

    def compare(self, label: str, runs: Sequence[Run], report: Callable[[Mismatch], None]) -> None:
        """Read `runs` in stream order, and call `report` if one holds other bytes."""

    def move(self, label: str, pairs: Sequence[tuple[int, int]], size: int) -> None: ...

    def peek(self, address: int, size: int) -> bytes:
        """What the operation that is being reported as `Executed` found at an address."""

    def observe(self) -> None:
        """Emit the events of the operations that have completed, without waiting for any."""

    def hold(self, role: Role) -> None:
        """Let `role` run only as far as the engine's thread is blocked on it."""

    def release(self, role: Role) -> bool:
        """End a hold and say whether it ever held anything back."""

    def fail_next_load(self, armed: bool) -> bool:
        """Arm or disarm the fault, and say whether it was armed."""

    def settle(self, seconds: float) -> None:
        """Let `seconds` pass and everything that is not held back run. Orders nothing."""

    def live_threads(self) -> Sequence[LiveThread]: ...

    def expect_unsimulated_threads(self) -> None:
        """Say that native threads, other processes or an earlier example's threads may do part
        of the subject's work, so that a wait is given real time before it is called a hang."""

    @property
    def used_real_time(self) -> bool:
        """Whether the example may go differently when it is run again."""

    def close(self) -> None: ...


class SimulatedSession(DeviceSession, Protocol):
    io: IoFaults

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Capture what `launch` launches in a CUDA graph, and return what replays the graph."""

    def held_streams(self, role: Role) -> Sequence[StreamQueue]:
        """Those that the hold is stopping now, the one whose transfer was launched first first."""


class Device(Protocol):
    """Created once per process, before the subject is imported."""

    @property
    def detects_races(self) -> bool:
        """If not, a race shows only as wrong bytes, and only in an order that is forced."""

    def describe(self) -> dict[str, str]:
        """At least `kind` (`hardware` or `simulator`), `name` and `torch`."""

    def session(self, trace: Trace, schedule: Sequence[int]) -> DeviceSession: ...


@dataclass
class StoreFaults:
    """What a case can do to a store behind the connector. The functions hit every Nth of
    its objects, and return how many that were."""

    evict: Callable[[int], int]
    damage: Callable[[int], int]
    """Leaves them listed, but unreadable."""
    fail_next_put: bool | None = None
    """None if it cannot. The store clears it when it has."""
    is_expected: bool = True
    """Whether the connector is known to be written for these faults."""


@dataclass
class NetworkFaults:
    """What a case can do to the network between engines, and between an engine and its store."""

    is_modelled: bool = False
    is_up: bool = True
    mishap: Mishap | None = None
    """What is to happen to one exchange. The network clears it when it has."""
    exchanges_to_spare: int = 0
    delay_seconds: float = 0
    corrupts_next_transfer: bool = False


@dataclass(frozen=True)
class Bench:
    """What one example gives its subject."""

    device: DeviceSession
    trace: Trace
    model: Model
    detects_races: bool
    prompt_salt: str = ""
    worker: WorkerKind = "real"
    subject: Subject = field(default_factory=lambda: Subject(name=""))
    """With what the settings and probing have added."""
    stores: list[StoreFaults] = field(default_factory=list)
    network: NetworkFaults = field(default_factory=NetworkFaults)
    kept: dict[str, Any] = field(default_factory=dict)
    """For the adapter to keep what outlives a restart of the engine."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the example has ended."""
