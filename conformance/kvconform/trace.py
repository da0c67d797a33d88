"""The events of a run. Rules read these and nothing else."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvconform.core.missing import misfit, not_the_subjects_fault
from kvconform.core.source import Site
from kvconform.core.validation import suggestion

if TYPE_CHECKING:
    from kvconform.model.fingerprints import Page, Text

Role = Literal["compute", "store", "load", "thread", "rank", "file"]
IoKind = Literal["load", "store", "file_read", "file_write", "socket"]
"""A copy to or from the device, or a call of the operating system."""
Span = tuple[int, int]
"""A half-open range of addresses."""
BlockTables = Sequence[Sequence[int]]
"""One request's block ids, for each KV cache group."""
NULL_BLOCK = 0
KV_APPEND = "the KV append"
"""Begins the label of the model's writes into blocks that their requests had already begun."""
ENGINE_THREAD = "engine"
_SIDES = {"f111": "prefill", "dec0": "decode"}
_SUFFIX = re.compile(f"-([0-9a-f]{{4}})({'|'.join(_SIDES)})")


def ids_on_a_pair(external_id: str, earlier_uses: int) -> tuple[str, str]:
    """On the prefill and on the decode engine. vLLM adds eight hexadecimal digits to an external
    id, and connectors may strip them to match a request's halves."""
    on_prefill, on_decode = (f"{external_id}-{earlier_uses:04x}{side}" for side in _SIDES)
    return on_prefill, on_decode if earlier_uses else external_id


def readable(text: str) -> str:
    """With each such suffix in words."""

    def in_words(suffix: re.Match[str]) -> str:
        uses = int(suffix[1], 16)
        return f" ({_SIDES[suffix[2]]}" + (f", use {uses + 1} of that id)" if uses else ")")

    return _SUFFIX.sub(in_words, text)


def external_id(request: str) -> str:
    return _SUFFIX.sub("", request)


def is_on_prefill(request: str) -> bool:
    return readable(request).rpartition(" (")[2].startswith("prefill")


class Trace:
    """Hands each event to those who listen for its type, and counts them as a logical clock."""

    def __init__(self) -> None:
        self.now = 0
        self.wants_callers = False
        """Whether to note who led up to each launch, which is too slow for a search."""
        self.scheduler_hook: str | None = None
        """The connector's hook that the scheduler is in now."""
        self._listeners: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)

    def listen(self, event_type: type, listener: Callable[[Any], None]) -> None:
        self._listeners[event_type].append(listener)

    def subscribe(self, observer: object) -> None:
        """Call `observer.on_step_ended(event)` for each `StepEnded`, and so on."""
        for name, event_type in handlers_of(type(observer)).items():
            self.listen(event_type, getattr(observer, name))

    def listen_to_all(self, listener: Callable[[Any], None]) -> None:
        for event_type in _HANDLERS.values():
            self.listen(event_type, listener)

    def is_heard(self, event_type: type) -> bool:
        return bool(self._listeners[event_type])

    def tick(self) -> int:
        self.now += 1
        return self.now

    def emit(self, event: Event) -> None:
        self.now += 1
        for listener in self._listeners[type(event)]:
            listener(event)

    def close(self) -> None:
        self._listeners.clear()

    def guard_with(self, lock: AbstractContextManager[object]) -> None:
        """For a device whose threads really run at once. Listeners then hear one event at a time.
        The simulator runs one thread at a time, and so is spared the lock."""

        def guarded(method: Callable[..., Any], *args: Any) -> Any:
            with lock:
                return method(*args)

        for name in ("tick", "emit", "close"):
            setattr(self, name, functools.partial(guarded, getattr(self, name)))


_HANDLERS: dict[str, type] = {}
_HANDLERS_OF: dict[type, dict[str, type]] = {}


def handlers_of(observer: type) -> dict[str, type]:
    """A misspelt handler would never be called, and its rule would pass for ever."""
    if observer not in _HANDLERS_OF:
        names = [name for name in dir(observer) if name.startswith("on_")]
        for name in (name for name in names if name not in _HANDLERS):
            hint = suggestion(name, _HANDLERS)
            raise TypeError(f"{observer.__name__}.{name} names no event; {hint}")
        _HANDLERS_OF[observer] = {name: _HANDLERS[name] for name in names}
    return _HANDLERS_OF[observer]


class Event:
    def __init_subclass__(cls) -> None:
        words = re.findall("[A-Z]+[a-z]*", cls.__name__)
        _HANDLERS["_".join(["on", *words]).lower()] = cls


# From the device.


@dataclass(slots=True, eq=False)
class Operation:
    """A kernel, a copy, or the host's own access to a tensor."""

    label: str
    site: Site | None
    """None for the harness's own operations, such as the model's."""
    stream: str | None
    thread: str
    launched_at: int
    follows_record_at: int | None = None
    """When the event that its stream last waited for was recorded."""
    callers: Sequence[Site] = ()
    rank: int = 0
    runner_site: Site | None = None
    """In place of `site`, if vLLM's model runner launched it."""
    is_pinned: bool | None = None
    """Of the host's end of a copy that is to be asynchronous. Only the simulator says."""
    roles: tuple[Role, ...] = ()
    """The holds that stop it on its stream. Only the simulator says."""

    @property
    def kind(self) -> str:
        return re.sub(r" of (layer|module) \d+$", "", self.label)

    def __str__(self) -> str:
        place = f"on {self.stream}" if self.stream else f"by the {self.thread} thread"
        site = self.site or self.runner_site
        return f"{self.label} {place}" + (f" at {site}" if site else "")


class Access(NamedTuple):
    operation: Operation
    writes: bool


@dataclass
class Executed(Event):
    """An operation of the subject has just taken effect."""

    operation: Operation
    reads: Sequence[Span]
    writes: Sequence[Span]
    changed: Sequence[bool]
    """For each span in `writes`, whether it now holds other bytes than before."""


@dataclass
class Computed(Event):
    """An operation of the model has just taken effect."""

    operation: Operation
    reads: Sequence[Span]
    writes: Sequence[Span]


@dataclass
class Race(Event):
    """Two accesses that nothing orders, and whose order matters. `first` was launched first."""

    first: Access
    second: Access
    address: int
    on_device: bool
    reuse: str = ""
    """How the allocator gave the memory a second owner, if it did."""


@dataclass
class Recorded(Event):
    event_id: int
    site: Site | None
    stream: str


@dataclass
class Waited(Event):
    """A thread made `stream`, or else itself, wait for the record made at `recorded_at`."""

    event_id: int | None
    recorded_at: int
    thread: str
    stream: str | None
    site: Site | None
    awaited_stream: str
    rank: int = 0

    @property
    def blocks_host(self) -> bool:
        return self.stream is None


@dataclass
class CopyFailed(Event):
    """The device refused a load because the case said so."""

    writes: Sequence[Span]


@dataclass
class IoFailed(Event):
    """The case has made I/O fail beneath the subject, which has not said that it survives that."""

    what: str
    is_in_a_store: bool = False
    """Whether the subject was storing KV, and so was told that this KV has not been stored."""


@dataclass
class HookBlocked(Event):
    """The scheduler's thread has had to wait for something within one of the connector's hooks."""

    hook: str
    on: str
    site: Site | None


@dataclass
class HoldLifted(Event):
    """A real device let held work go although nobody was seen to wait for it."""

    role: Role
    reason: str


@dataclass
class NotPortable(Event):
    """The subject used CUDA on a device that is not an NVIDIA GPU."""

    call: str
    site: Site | None


@dataclass
class Crashed(Event):
    error: BaseException
    site: Site


@dataclass
class ErrorLogged(Event):
    """The subject caught an exception of its own, logged it as an error, and went on."""

    error: BaseException
    site: Site


@dataclass
class NewlyRefused(Event):
    """The subject does not take this set-up, and the code before the change did."""

    reason: str
    error: BaseException | None = None
    """None if it was not even started."""


@dataclass
class Inconclusive(Event):
    """The harness cannot follow the subject, so nothing that comes after this is judged."""

    reason: str
    is_a_misfit: bool = False
    """Whether the cause is that the adapter and this vLLM do not fit together."""
    is_a_harness_error: bool = False


def harness_error(stack: str) -> Inconclusive:
    return Inconclusive(f"an error in the harness:\n{stack}", is_a_harness_error=True)


def failure(error: BaseException, site: Site) -> Crashed | Inconclusive:
    """What an exception in the subject means."""
    if cause := misfit(error):
        return Inconclusive(cause, is_a_misfit=True)
    if cause := not_the_subjects_fault(error):
        return Inconclusive(f"{cause} (at {site})")
    return Crashed(error, site)


@dataclass
class Unseen(Event):
    """The subject did something that the checks cannot follow in full."""

    what: str


@dataclass
class Deadlocked(Event):
    threads: str
    """What each thread waits for, with its stack."""
    site: Site | None


# From the model.


@dataclass
class Forwarded(Event):
    """A forward pass that computes a request's tokens `start` to `end` has been launched."""

    request: str
    start: int
    end: int
    block_tables: BlockTables


@dataclass
class WrongKV(Event):
    description: str
    last_writer: Operation | None
    is_another_tenants: bool = False
    block: int | None = None
    found: bytes = b""
    expected: bytes = b""


@dataclass
class WeightsUsed(Event):
    module: int


@dataclass
class WrongWeights(Event):
    description: str
    last_writer: Operation | None


@dataclass
class Stored(Event):
    """The subject read (part of) a page of the KV cache."""

    operation: Operation
    block: int
    page: Page | None
    """None unless the bytes are one whole page of some request."""
    invalid_content: str
    """What the bytes are instead."""
    copies_begun: int = 1
    """How often it read the page's first byte: 0 for a later piece of a copy."""


@dataclass
class Loaded(Event):
    """The subject wrote (part of) a page of the KV cache."""

    operation: Operation
    block: int
    address: int
    changed: bool


@dataclass
class CacheRace(Event):
    """A `Race` on a block of the KV cache other than the null block."""

    first: Access
    second: Access
    block: int


@dataclass
class BufferRace(Event):
    """A `Race` outside the KV cache."""

    first: Access
    second: Access
    on_device: bool
    reuse: str = ""


# From the adapter, before the engine acts on them.


@dataclass
class LookedUp(Event):
    request: str
    num_tokens: int
    local_tokens: int
    hit_tokens: Any
    """As answered, however ill-formed."""
    is_async: bool
    site: Site | None


@dataclass
class Granted(Event):
    """Blocks were allocated, and `external_tokens` after the local hit are to be loaded."""

    request: str
    block_tables: BlockTables
    local_tokens: int
    external_tokens: int
    is_async: bool
    uncached: BlockTables = ()
    """The blocks that were no local hit. With Mamba states, vLLM counts the full attention group's
    hit as the local one, and leaves what the other groups lack of it to the load."""


@dataclass
class MetadataBuilt(Event):
    metadata: object
    changed_scheduler_output: bool
    site: Site | None


@dataclass
class Preempted(Event):
    request: str


@dataclass
class Finished(Event):
    """The finish hook ran. With `held`, the blocks stay until the request is reported sent."""

    request: str
    num_tokens: int
    num_computed_tokens: int
    held: bool
    site: Site | None = None


@dataclass
class ChangedHands(Event):
    """The pool took blocks back or handed them out. Emitted only if the trace `wants_callers`."""

    blocks: Collection[int]
    freed: bool
    callers: Sequence[Site]


@dataclass
class WorkerChosen(Event):
    """An engine of vLLM's is about to start, on vLLM's own worker unless a reason is given."""

    imitated_because: str | None


@dataclass
class MemoryReleased(Event):
    """A worker has gone to sleep, and the KV cache's pages at these addresses are unmapped."""

    pages: Collection[int]


@dataclass
class Abandoned(Event):
    """Nobody will come for this held request, whose lease lasts so long."""

    request: str
    lease_seconds: float


@dataclass
class Reported(Event):
    site: Site | None
    received: Collection[str] = ()
    sent: Collection[str] = ()
    failed: Collection[str] = ()
    invalid_blocks: Collection[int] = ()


# From the suite's driver.


@dataclass
class Submitted(Event):
    request: str
    text: Text
    prompt_tokens: int
    max_tokens: int
    skips_cache: bool
    to_an_idle_engine: bool = False
    """Whether all earlier requests and their transfers are over."""


@dataclass
class RequestFailed(Event):
    """The engine ended it early, with no abort."""

    request: str


@dataclass
class Disturbed(Event):
    """The case has let time pass, or injected these faults."""

    faults: Collection[str]


@dataclass
class Appended(Event):
    """A streaming session has got more input, so that its prompt now has so many tokens."""

    request: str
    text: Text
    prompt_tokens: int


@dataclass
class LeftBehind(Event):
    """A killed engine's files in /dev/shm, which its successor has neither used nor removed."""

    sizes: Sequence[int]


@dataclass
class Restarted(Event):
    """The engine has drained and shut down, and another is about to start."""


@dataclass
class CacheReset(Event):
    external: bool


@dataclass
class StepEnded(Event):
    """An engine step or a queue call has returned, and all that is not held back has run."""

    holding: bool
    polled: bool
    """Whether the subject had its chance to report completions."""
    seconds: float


@dataclass
class Stalled(Event):
    """Nothing is held back and no fault is injected, yet steps achieve nothing."""

    requests: Sequence[str]
    steps: int


@dataclass
class Rested(Event):
    """The engine has no work left. `after_waking` blocks stayed in use even when it ran again."""

    requests: Sequence[str]
    used_blocks: int
    after_waking: int


@dataclass
class AuditBegan(Event):
    """The case's own workload has drained. What follows are the suite's probes."""


@dataclass
class CapacityProbed(Event):
    """A fresh prompt that just fits the host tier has run alone since `began_at`."""

    request: str
    began_at: int


@dataclass
class DiskProbed(Event):
    """The first `tokens` of `request` were stored and then pushed out of the host tier by others,
    with no fault or external reset since. It has asked for them again, and had `hit_tokens`."""

    request: str
    tokens: int
    hit_tokens: int


@dataclass
class ResetProbed(Event):
    """The connector of an idle engine was reset. A refusal counts if a new engine's took one."""

    was_refused: bool


class Census(NamedTuple):
    """Of the containers that a connector owns, each under the attribute that holds it."""

    entries: Mapping[str, int]
    counts: Mapping[str, int]
    """The sum of the integers that its entries hold, such as reference counts."""


@dataclass
class Soaked(Event):
    """One prompt was sent again and again, and the idle engine's census taken after each round.
    The requests of the first rounds completed, and those of the later ones were aborted."""

    completed: Sequence[Census]
    aborted: Sequence[Census]
    have_shrunk: Collection[str] = ()
    """The containers that were seen to lose entries, and so are cleaned up."""


@dataclass
class QueueCall(Event):
    """A call on a copy queue has returned, or has raised if `refused`."""

    name: Literal["store", "load", "poll", "flush", "shutdown"]
    began_at: int
    site: Site | None
    job: str | None = None
    blocks: Sequence[int] = ()
    refused: bool = False


class LiveThread(NamedTuple):
    name: str
    is_daemon: bool


@dataclass
class ShutDown(Event):
    """The subject's shutdown has returned, with these of its threads still running."""

    threads: Sequence[LiveThread]
