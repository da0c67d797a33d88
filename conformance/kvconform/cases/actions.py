"""What a case may do. The machines, the fuzzer, the reducer and case files share these."""

from collections.abc import Set
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from kvconform.core.setups import MAX_TOKENS, EngineSetup, QueueSetup, RingSetup, Strict
from kvconform.protocols import Side
from kvconform.trace import Role

Name = Annotated[str, Field(min_length=1, max_length=64, coerce_numbers_to_str=True)]
Times = Annotated[int, Field(ge=1, le=1000)]
REQUEST_OPTIONS = ("salt", "adapter", "image", "skips_cache", "stops", "streams")
_RESET_FLAGS = {"external reset": "external", "forced reset": "running"}


class Action(Strict):
    name: ClassVar[str]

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

    def without(self, conditions: Set[str]) -> "Action | None":
        """What is left of it in a case that is run without these."""
        if not conditions:
            return self
        if self.kind in conditions:
            return None
        changes = dict(change for name, change in self.departures.items() if name in conditions)
        return self.model_copy(update=changes) if changes else self

    @property
    def plainer(self) -> "Action | None":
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


def simplest_value(action: Action, key: str) -> Any:
    """The default. A required number has 1 for one, and a required name has none."""
    field, value = type(action).model_fields[key], getattr(action, key)
    return field.default if not field.is_required() else 1 if type(value) is int else value


class _HasFaultFlags(Action):
    """Its flags `external` and `running` are faults with names of their own."""

    @property
    def departures(self) -> dict[str, tuple[str, Any]]:
        flags = (item for item in _RESET_FLAGS.items() if getattr(self, item[1], False))
        return {fault: (flag, False) for fault, flag in flags}

    @property
    def injected_faults(self) -> set[str]:
        return set(self.departures)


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


class Append(Action):
    """More input for a session whose output is complete. As in vLLM, it replaces the last token."""

    name = "append"
    request: Name
    tokens: int = Field(ge=1, lt=MAX_TOKENS)

    def without(self, conditions: Set[str]) -> Action | None:
        return None if "streams" in conditions else super().without(conditions)


class Step(Action):
    name = "step"
    times: Times = 1


class Wait(Action):
    """Steps once a second, on the virtual clock."""

    name = "wait"
    seconds: Times = 1


class Abort(Action):
    """With `mid_step`, runs one step, during whose forward pass the abort arrives."""

    name = "abort"
    request: Name
    mid_step: bool = False
    error: bool = False

    @property
    def injected_faults(self) -> set[str]:
        return {self.name}

    def without(self, conditions: Set[str]) -> Action | None:
        return super().without(conditions) or (Step() if self.mid_step else None)


class Reset(_HasFaultFlags):
    """Resets the device's prefix cache; also the `external` one; after preempting `running`."""

    name = "reset"
    external: bool = False
    running: bool = False

    def without(self, conditions: Set[str]) -> Action | None:
        """One that was there for its faults goes with the last of them."""
        left = super().without(conditions)
        return None if left and self.injected_faults and not left.injected_faults else left


class Fault(Action):
    @property
    def injected_faults(self) -> set[str]:
        return {self.name}


class FailLoad(Fault):
    name = "fail_load"


class FailStore(Fault):
    name = "fail_store"


class Evict(Fault):
    """The store behind the connector drops every `every`-th object, whatever it has promised."""

    name = "evict"
    every: int = Field(default=1, ge=1, le=16)


class Damage(Evict):
    """As `evict`, but the objects stay listed, and reading them fails from then on."""

    name = "damage"


class Restart(Fault):
    """Drains the engine and starts another, over whatever outlives it."""

    name = "restart"


class Kill(Fault):
    """As `restart`, but the files that the next engine finds are those of this moment."""

    name = "kill"

    @property
    def plainer(self) -> Action:
        return Restart()


class Pause(Fault):
    """Schedules no more requests. The engine goes on stepping while its connector has work."""

    name = "pause"


class Sleep(_HasFaultFlags):
    """Pauses, and once the engine is idle, resets the prefix cache and gives up the KV cache's
    memory. With `external`, as after a weight update, it resets the external cache too."""

    name = "sleep"
    external: bool = False

    @property
    def injected_faults(self) -> set[str]:
        return {self.name, *super().injected_faults}

    @property
    def plainer(self) -> Reset:
        return Reset(external=self.external, running=True)


class Resume(Action):
    """Ends a pause, and wakes an engine that sleeps."""

    name = "resume"


class Stall(Fault):
    """As `wait`, but one engine of a pair takes no steps, and so sends no heartbeats."""

    name = "stall"
    side: Side
    seconds: Times = 1

    @property
    def plainer(self) -> Action:
        return Wait(seconds=self.seconds)


class Disconnect(Fault):
    """As `wait`, but the engines of a pair can start no transfer and send no message."""

    name = "disconnect"
    seconds: Times = 1

    @property
    def plainer(self) -> Action:
        return Wait(seconds=self.seconds)


class Hold(Action):
    name = "hold"
    role: Role

    @property
    def kind(self) -> str:
        return f"hold {self.role}"


class Release(Action):
    name = "release"
    role: Role

    @property
    def kind(self) -> str:
        return f"release {self.role}"


class Store(Action):
    """Computes `blocks` blocks and submits their store at once."""

    name = "store"
    job: Name
    blocks: int = Field(default=1, ge=1, le=32)


class Load(Action):
    """Loads what the completed store `source` wrote."""

    name = "load"
    job: Name
    source: Name


class Poll(Action):
    name = "poll"


class Flush(Action):
    name = "flush"


class Shutdown(Action):
    name = "shutdown"


class Forward(Action):
    name = "forward"
    times: Times = 1


class Vocabulary(NamedTuple):
    drives: str
    """The field of `Subject` that the suite needs."""
    setup: type[Strict]
    actions: dict[str, type[Action]]


def _vocabulary(drives: str, setup: type[Strict], *actions: type[Action]) -> Vocabulary:
    actions += (Hold, Release)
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
    Restart,
    Kill,
    Append,
    Pause,
    Sleep,
    Resume,
    Stall,
    Disconnect,
)
SUITES = {
    "lifecycle": _ENGINE,
    "stores": _ENGINE,
    "queue": _vocabulary("queue", QueueSetup, Store, Load, Poll, Flush, Shutdown),
    "ring": _vocabulary("ring", RingSetup, Forward),
}
