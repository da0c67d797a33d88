"""What a case may do, and when. Drivers, the fuzzer, the machines and the reducer share these."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from kvconform.core.setups import (
    MAX_MODULES,
    MAX_TOKENS,
    EngineSetup,
    QueueSetup,
    RingSetup,
    Strict,
)
from kvconform.protocols import Mishap, Side
from kvconform.trace import IoKind, Role

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver
    from kvconform.harness.drivers.queue import QueueDriver
    from kvconform.harness.drivers.ring import RingDriver

Name = Annotated[str, Field(min_length=1, max_length=64, coerce_numbers_to_str=True)]
MAX_TIMES = 1000
Times = Annotated[int, Field(ge=1, le=MAX_TIMES)]
REQUEST_OPTIONS = ("salt", "adapter", "image", "skips_cache", "stops", "streams")
_RESET_FLAGS = {"external reset": "external", "forced reset": "running"}


def _first(*objections: tuple[object, str | None]) -> str | None:
    return next((reason for applies, reason in objections if applies and reason), None)


def _lacks(driver: Any, capability: str | None) -> str | None:
    is_lacking = capability and capability not in driver.subject.capabilities
    return _first((is_lacking, f"the subject lacks the capability {capability}"))


class Action(Strict):
    name: ClassVar[str]
    capability: ClassVar[str | None] = None

    @classmethod
    def why_not_offered(cls, driver: Any) -> str | None:
        """Why no action of this type applies to the driver's subject and set-up."""
        return _lacks(driver, cls.capability)

    def why_not_now(self, driver: Any) -> str | None:
        """Why it does not apply with these arguments, in the driver's present state."""
        return None

    def is_futile(self, driver: Any) -> bool:
        """Whether it applies but would change nothing, so that a search need not draw it."""
        return False

    def depends_on_timing(self, driver: Any) -> bool:
        """False if it drains the engine first, so that a search need not try it at each event."""
        return True

    @property
    def injected_faults(self) -> set[str]:
        """The ways in which it is a fault, or cuts something short."""
        return set()

    @property
    def kind(self) -> str:
        """The condition that a case has for having this action."""
        return self.name

    @property
    def departures(self) -> dict[str, tuple[str, Any]]:
        """For each argument that could be simpler, its condition, with its key and that value."""
        simplest = {key: simplest_value(self, key) for key in type(self).model_fields}
        return {
            key if key in REQUEST_OPTIONS else f"{self.name}.{key}": (key, value)
            for key, value in simplest.items()
            if getattr(self, key) != value
        }

    def without(self, conditions: Set[str]) -> Action | None:
        """What is left of it in a case that is run without these."""
        if not conditions:
            return self
        if self.kind in conditions:
            return None
        changes = dict(change for name, change in self.departures.items() if name in conditions)
        return self.model_copy(update=changes) if changes else self

    @property
    def plainer(self) -> Action | None:
        """An action that does a part of this one, which may be all that a failure needs."""
        return None

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def __str__(self) -> str:
        """For example `submit A (tokens 20)` or `reset (external)`."""
        arguments = self.arguments()
        subject = [
            str(arguments.pop(k)) for k in ("request", "job", "role", "side") if k in arguments
        ]
        times = [f"x{arguments.pop('times')}"] if "times" in arguments else []
        rest = ", ".join(k if v is True else f"{k} {v}" for k, v in arguments.items())
        return " ".join([self.name, *subject, *times, *([f"({rest})"] if rest else [])])


def nth_name(number: int) -> str:
    """A, B, ... Z, A1, B1 and so on."""
    return chr(ord("A") + number % 26) + (str(number // 26) if number >= 26 else "")


def with_merged_steps(actions: Iterable[Action]) -> tuple[Action, ...]:
    merged: list[Action] = []
    for action in actions:
        last = merged[-1] if merged else None
        if type(last) is Step and type(action) is Step and last.times + action.times <= MAX_TIMES:
            merged[-1] = Step(times=last.times + action.times)
        else:
            merged.append(action)
    return tuple(merged)


def simplest_value(action: Action, key: str) -> Any:
    """The default. A required number has 1 for one, and a required name has none."""
    field, value = type(action).model_fields[key], getattr(action, key)
    return field.default if not field.is_required() else 1 if type(value) is int else value


class Fault(Action):
    @property
    def injected_faults(self) -> set[str]:
        return {self.name}


class _HasFaultFlags(Action):
    """Its flags `external` and `running` are faults with names of their own."""

    external: bool = False

    @property
    def departures(self) -> dict[str, tuple[str, Any]]:
        flags = (item for item in _RESET_FLAGS.items() if getattr(self, item[1], False))
        return {fault: (flag, False) for fault, flag in flags}

    @property
    def injected_faults(self) -> set[str]:
        return {*super().injected_faults, *self.departures}

    def why_not_now(self, driver: EngineDriver) -> str | None:
        return super().why_not_now(driver) or _first(
            (self.external, _lacks(driver, "external-reset")),
            (
                self.external and driver.setup.engines > 1,
                "it would empty the store under the other engine",
            ),
        )


class Submit(Action):
    """A request's text is its prompt and then its output. With `prefix`, the first `shared`
    tokens (all of them by default) are that request's, so a longer prompt is a follow-up. With
    `differs_for`, only so many tokens after those are its own."""

    name = "submit"
    request: Name
    tokens: int = Field(ge=1, lt=MAX_TOKENS)
    max_tokens: int = Field(default=1, ge=1, lt=MAX_TOKENS)
    prefix: Name | None = None
    shared: int | None = Field(default=None, ge=0, le=MAX_TOKENS)
    differs_for: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    priority: int = Field(default=0, ge=0, le=100)
    salt: Name | None = None
    adapter: Name | None = None
    image: Name | None = None
    """Its first token stands for this image."""
    engine: int = Field(default=0, ge=0, le=1)
    skips_cache: bool = False
    stops: bool = False
    """Its last token is a stop token, so the scheduler does not see the end coming."""
    streams: bool = False
    """A session: after its output it keeps its blocks, until an `append` or an `abort`."""

    @property
    def injected_faults(self) -> set[str]:
        return {"streams"} if self.streams else set()

    def why_not_now(self, driver: EngineDriver) -> str | None:
        length = driver.setup.max_model_len
        return _first(
            (self.request in driver.requests, "the name is taken"),
            (self.tokens >= length, f"the prompt leaves no room in max_model_len {length}"),
            (self.streams, Append.why_not_offered(driver)),
        )


class Append(Action):
    """More input for a session whose output is complete. As in vLLM, it replaces the last token."""

    name, capability = "append", "streaming"
    request: Name
    tokens: int = Field(ge=1, lt=MAX_TOKENS)

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return super().why_not_offered(driver) or _first(
            (driver.setup.draft_tokens, "a session with drafts is not modelled")
        )

    def why_not_now(self, driver: EngineDriver) -> str | None:
        if self.request not in driver.waiting_sessions:
            return "there is no such session that waits for input"
        session = driver.requests[self.request]
        length = session.length - 1 + self.tokens + session.submitted.max_tokens
        return _first(
            (length >= driver.setup.max_model_len, "the session would outgrow max_model_len")
        )

    def without(self, conditions: Set[str]) -> Action | None:
        return None if "streams" in conditions else super().without(conditions)


class Step(Action):
    name = "step"
    times: Times = 1

    def is_futile(self, driver: EngineDriver) -> bool:
        return not driver.has_work()


class Wait(Action):
    """Steps once a second, on the virtual clock."""

    name = "wait"
    seconds: Times = 1

    def why_not_now(self, driver: EngineDriver) -> str | None:
        is_stopped = {"thread", "compute"}.intersection(driver.held)
        return _first(
            (is_stopped, "a thread or the compute stream is held, and timeouts would fire")
        )

    @property
    def plainer(self) -> Action:
        return Step(times=self.seconds)

    def is_futile(self, driver: EngineDriver) -> bool:
        return not driver.has_work()


class Abort(Fault):
    """With `mid_step`, runs one step, during whose forward pass the abort arrives."""

    name = "abort"
    request: Name
    mid_step: bool = False
    error: bool = False

    def why_not_now(self, driver: EngineDriver) -> str | None:
        is_over = self.request not in (*driver.live, *driver.waiting_sessions)
        return _first((is_over, "there is no such unfinished request"))

    def without(self, conditions: Set[str]) -> Action | None:
        return super().without(conditions) or (Step() if self.mid_step else None)


class Reset(_HasFaultFlags):
    """Resets the device's prefix cache; also the `external` one; after preempting `running`."""

    name = "reset"
    running: bool = False

    def is_futile(self, driver: EngineDriver) -> bool:
        return not (driver.live if self.running else driver.requests)

    def without(self, conditions: Set[str]) -> Action | None:
        """One that was there for its faults goes with the last of them."""
        left = super().without(conditions)
        return None if left and self.injected_faults and not left.injected_faults else left


class FailLoad(Fault):
    """With `lasts`, the host tier's slot that it read stays unreadable until it is rewritten."""

    name = "fail_load"
    lasts: bool = False

    def why_not_now(self, driver: EngineDriver) -> str | None:
        is_plain = driver.io and not (driver.subject.fail_loads or driver.setup.disk_tier)
        return _first(
            (self.lasts, _lacks(driver, "host-tier")),
            (self.lasts and not is_plain, "only the simulator's own copies can keep failing"),
        )

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        if not driver.setup.sync_load:
            return _lacks(driver, "load-failure")
        return _lacks(driver, "sync-load-failure") or _first(
            (len(driver.setup.groups) > 1, "only for one group can a synchronous load fail")
        )

    def is_futile(self, driver: EngineDriver) -> bool:
        return driver.load_will_fail


class FailStore(Fault):
    name = "fail_store"

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return _first((not driver.fallible_stores, "the subject has no store whose puts can fail"))

    def is_futile(self, driver: EngineDriver) -> bool:
        return bool(driver.fallible_stores[0].fail_next_put)


class Evict(Fault):
    """The store behind the connector drops every `every`-th object, whatever it has promised."""

    name = "evict"
    every: int = Field(default=1, ge=1, le=16)

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return _first((not driver.bench.stores, "there is no modelled store behind the connector"))

    def why_not_now(self, driver: EngineDriver) -> str | None:
        is_expected = all(store.is_expected for store in driver.bench.stores)
        return None if is_expected else driver.why_a_load_must_not_fail

    def is_futile(self, driver: EngineDriver) -> bool:
        return not driver.stats["stores"]


class Damage(Evict):
    """As `evict`, but the objects stay listed, and reading them fails from then on."""

    name = "damage"


class _FailsIo(Fault):
    """It reaches any connector. One that raises gets a warning, and wrong KV is a failure."""

    of: IoKind

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return _first(
            (not driver.io, "only the simulator can do that"),
            (driver.subject.withheld, "the connector's store may hold your data"),
        )

    def why_not_now(self, driver: EngineDriver) -> str | None:
        return driver.why_a_load_must_not_fail

    def is_futile(self, driver: EngineDriver) -> bool:
        assert driver.io
        return self.of not in driver.io.in_use or self.of in driver.io.calls_to_spare


class IoError(_FailsIo):
    """The `nth` call of one kind from now on fails. A write to a file gets halfway first."""

    name = "io_error"
    nth: int = Field(default=1, ge=1, le=64)


class Outage(_FailsIo, Wait):
    """As `wait`, but every call of one kind fails meanwhile."""

    name = "outage"

    def why_not_now(self, driver: EngineDriver) -> str | None:
        return super().why_not_now(driver) or Wait.why_not_now(self, driver)

    def is_futile(self, driver: EngineDriver) -> bool:
        return super().is_futile(driver) or not driver.has_work()

    @property
    def plainer(self) -> Action:
        return IoError(of=self.of)


class Soak(Fault):
    """Drains the engine. Then sends one prompt again and again, first to its end and then with an
    abort after each number of steps, to see whether what the connector holds keeps growing."""

    name, capability = "soak", "census"

    def why_not_now(self, driver: EngineDriver) -> str | None:
        return _first(
            (driver.held or driver.pausing, "something is held, or the engine is paused"),
            (driver.stats["soaks"], "once is enough"),
        )

    def depends_on_timing(self, driver: EngineDriver) -> bool:
        return False


class Restart(Fault):
    """Drains the engine and starts another, over whatever outlives it."""

    name = "restart"

    def is_futile(self, driver: EngineDriver) -> bool:
        return not driver.requests

    def depends_on_timing(self, driver: EngineDriver) -> bool:
        return False


class Kill(Restart):
    """As `restart`, but the files that the next engine finds are those of this moment."""

    name = capability = "kill"

    def depends_on_timing(self, driver: EngineDriver) -> bool:
        return driver.may_write_files

    @property
    def plainer(self) -> Action:
        return Restart()


class Pause(Fault):
    """Schedules no more requests. The engine goes on stepping while its connector has work."""

    name = capability = "pause"

    def why_not_now(self, driver: EngineDriver) -> str | None:
        return _first((driver.pausing, "the engine is paused already"))


class Sleep(_HasFaultFlags, Pause):
    """Pauses, and once the engine is idle, resets the prefix cache and gives up the KV cache's
    memory. With `external`, as after a weight update, it resets the external cache too."""

    name = "sleep"

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return super().why_not_offered(driver) or _first(
            (not driver.can_sleep, "the connector says that it does not support sleep mode")
        )

    @property
    def plainer(self) -> Reset:
        return Reset(external=self.external, running=True)


class Resume(Action):
    """Ends a pause, and wakes an engine that sleeps."""

    name = "resume"

    def is_futile(self, driver: EngineDriver) -> bool:
        return not driver.pausing


class Stall(Fault, Wait):
    """As `wait`, but one engine of a pair takes no steps, and so sends no heartbeats."""

    name, capability = "stall", "prefill-decode"
    side: Side

    @property
    def plainer(self) -> Action:
        return Wait(seconds=self.seconds)


class Retry(Fault):
    """The proxy of a pair tires of waiting for a request's first token, and sends the request again
    under the same external id. With `keeps_first`, it does not abort the first attempt."""

    name, capability = "retry", "prefill-decode"
    request: Name
    keeps_first: bool = False

    def why_not_now(self, driver: EngineDriver) -> str | None:
        is_waiting = self.request in driver.live and not driver.requests[self.request].output
        return _first((not is_waiting, "no such request waits for its first token"))


class _OnTheNetwork(Fault):
    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return _first((not driver.bench.network.is_modelled, "the subject has no modelled network"))


class Disconnect(_OnTheNetwork, Wait):
    """As `wait`, but the network between the engines, and to a remote store, is down."""

    name = "disconnect"

    @property
    def plainer(self) -> Action:
        return Wait(seconds=self.seconds)


class FailMessage(_OnTheNetwork):
    """The `nth` exchange on the network from now on is refused, lost, or late by `seconds`. It may
    be a handshake, a notification, a transfer, a call to a store, or a lookup's reply."""

    name = "fail_message"
    how: Mishap
    nth: int = Field(default=1, ge=1, le=64)
    seconds: Times = 1

    def is_futile(self, driver: EngineDriver) -> bool:
        return bool(driver.bench.network.mishap)


class CorruptTransfer(_OnTheNetwork):
    """The next transfer between two engines has one bit flipped, and reports success."""

    name = "corrupt_transfer"

    @classmethod
    def why_not_offered(cls, driver: EngineDriver) -> str | None:
        return super().why_not_offered(driver) or _first(
            (not driver.setup.kv_checksum, "without kv_checksum, nothing could notice it")
        )

    def is_futile(self, driver: EngineDriver) -> bool:
        return driver.bench.network.corrupts_next_transfer


class Hold(Action):
    name = "hold"
    role: Role

    @property
    def kind(self) -> str:
        return f"hold {self.role}"

    def why_not_now(self, driver: Any) -> str | None:
        return _first((self.role in driver.held, "it is held already"))


class Release(Action):
    name = "release"
    role: Role

    @property
    def kind(self) -> str:
        return f"{self.name} {self.role}"

    def why_not_now(self, driver: Any) -> str | None:
        return _first((self.role not in driver.held, "it is not held"))


class ReleaseOne(Release):
    """Lets one held stream run as far as the next event that was recorded on it, so that one
    transfer completes. The hold stays. With `newest`, it is the stream that was held last."""

    name = "release_one"
    newest: bool = False

    @classmethod
    def why_not_offered(cls, driver: Any) -> str | None:
        return _first((not driver.bench.detects_races, "only the simulator can do that"))

    def is_futile(self, driver: Any) -> bool:
        return len(driver.bench.device.held_streams(self.role)) <= self.newest

    @property
    def plainer(self) -> Action:
        return Release(role=self.role)


def _why_no_job(driver: QueueDriver, name: str, blocks: int, room: int) -> str | None:
    is_refused = driver.is_shut_down and "refuses-late-submissions" not in driver.subject.claims
    return _first(
        (any(job.name == name for job in driver.jobs), "the name is taken"),
        (is_refused, "the subject does not claim refuses-late-submissions"),
        (blocks > room, "too many blocks are held by other jobs"),
    )


class Store(Action):
    """Computes `blocks` blocks and submits their store at once."""

    name = "store"
    job: Name
    blocks: int = Field(default=1, ge=1, le=32)

    def why_not_now(self, driver: QueueDriver) -> str | None:
        return _why_no_job(driver, self.job, self.blocks, driver.room)


class Load(Action):
    """Loads what the completed store `source` wrote."""

    name = "load"
    job: Name
    source: Name

    def why_not_now(self, driver: QueueDriver) -> str | None:
        if not (stored := driver.resident.get(self.source)):
            return f"{self.source} is not a completed, resident store"
        return _why_no_job(driver, self.job, len(stored.slots), len(driver.free_blocks))


class Poll(Action):
    name = "poll"

    def why_not_now(self, driver: QueueDriver) -> str | None:
        return _first((driver.is_shut_down, "the queue is shut down"))


class Flush(Poll):
    name = "flush"


class Shutdown(Action):
    name = "shutdown"

    def is_futile(self, driver: QueueDriver) -> bool:
        return not driver.jobs


class Forward(Action):
    """With `graph`, each pass is the replay of a CUDA graph, which is captured on first use."""

    name = "forward"
    times: Times = 1
    graph: bool = False

    def why_not_now(self, driver: RingDriver) -> str | None:
        return _first(
            (self.graph, _lacks(driver, "graphs")),
            (self.graph and not driver.bench.detects_races, "only the simulator can do that"),
            (self.graph and driver.setup.after_loading == "nz", "NZ weights cannot be captured"),
        )


class FailForward(Fault):
    """One pass, in which the `nth` module raises. The engine catches that, and goes on."""

    name, capability = "fail_forward", "failed-forward"
    nth: int = Field(default=1, ge=1, le=MAX_MODULES)

    def why_not_now(self, driver: RingDriver) -> str | None:
        return _first((self.nth > driver.setup.modules, "there are not so many modules"))


class Reload(Fault):
    """Between two passes, every module gets new weights, as in a weight update."""

    name, capability = "reload", "weight-reload"


class Vocabulary(NamedTuple):
    drives: str
    """The field of `Subject` that the suite needs."""
    setup: type[Strict]
    actions: dict[str, type[Action]]


def _vocabulary(drives: str, setup: type[Strict], *actions: type[Action]) -> Vocabulary:
    actions += (Hold, Release, ReleaseOne)
    return Vocabulary(drives, setup, {action.name: action for action in actions})


_ENGINE = _vocabulary(
    "engine",
    EngineSetup,
    Submit,
    Step,
    Wait,
    Abort,
    Reset,
    FailLoad,
    FailStore,
    Evict,
    Damage,
    IoError,
    Outage,
    Soak,
    Restart,
    Kill,
    Append,
    Pause,
    Sleep,
    Resume,
    Stall,
    Retry,
    Disconnect,
    FailMessage,
    CorruptTransfer,
)
SUITES = {
    "lifecycle": _ENGINE,
    "stores": _ENGINE,
    "queue": _vocabulary("queue", QueueSetup, Store, Load, Poll, Flush, Shutdown),
    "ring": _vocabulary("ring", RingSetup, Forward, FailForward, Reload),
}
FAULTS = (
    *(name for name, action in _ENGINE.actions.items() if issubclass(action, Fault)),
    FailForward.name,
    Reload.name,
    *_RESET_FLAGS,
)
