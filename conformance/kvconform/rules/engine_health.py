"""Rules on the engine staying alive, making progress and giving everything back."""

import pickle
import traceback

from kvconform import trace
from kvconform.core import source
from kvconform.core.errors import describe
from kvconform.rules.checker import AT, HOST_TIER, Checker, Requirement

REFUSAL = "refusal"
"""The kind of failure that a subject has for refusing what the base starts with."""
_IF_MEANT = "\nif the refusal is meant, add the feature to leave_out"


def _stack_at(site: source.Site) -> str:
    """The subject's stack for a device error, which has no traceback yet when it is reported."""
    if source.callers()[:1] == [site]:
        return source.subject_stack(traceback.walk_stack(None))
    return f"in work that was launched at {site} in {site.function}"


class RolesShareNothing(Checker):
    """The connector's metadata can be pickled and does not change after it has been sent to the
    workers. `build_connector_meta` does not modify the scheduler's output."""

    name, consequence = "roles-share-nothing", "crash"

    def setup(self) -> None:
        self._sent: list[tuple[trace.MetadataBuilt, bytes]] = []

    def on_metadata_built(self, event: trace.MetadataBuilt) -> None:
        self.exercised = True
        if event.changed_scheduler_output:
            message = "building the metadata changed the scheduler's output"
            self.fail(message, event.site, detail="output changed")
        try:
            self._sent.append((event, pickle.dumps(event.metadata)))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            message = f"the metadata cannot be sent to a worker process: {error}"
            self.fail(message, event.site, detail="cannot be pickled")

    def on_rested(self, event: trace.Rested) -> None:
        for built, as_sent in self._sent:
            if pickle.dumps(built.metadata) != as_sent:
                message = "a step's metadata was altered after it had been sent"
                harm = "a worker in the scheduler's own process sees the change, if it keeps it"
                self.fail(message, built.site, harm, latent=True, detail="altered later")


class KeepsEngineAwake(Checker):
    """`has_pending_push_work` returns True while the connector needs further engine steps to finish
    its transfers, and False afterwards. An idle engine takes no steps otherwise."""

    name, consequence = "keeps-engine-awake", "leak"

    def on_stalled(self, event: trace.Stalled) -> None:
        if not event.requests:
            message = f"with no request left, the engine still has work after {event.steps} steps"
            self.fail(message, None, consequence="hang", detail="never rests")

    def on_rested(self, event: trace.Rested) -> None:
        self.exercised = True
        if event.used_blocks and not event.after_waking:
            message = (
                f"the idle engine freed {event.used_blocks} of its blocks only when a request came"
            )
            self.fail(message, None, detail="sleeps early")


class _HostCapacity(Checker):
    """Finds pinned entries: under LRU, a prompt as large as the tier evicts all that is
    unpinned."""

    relies_on_capacity = True

    def setup(self) -> None:
        self._writes: list[trace.Executed] = []
        self._if_not_hit: tuple[str, str] | None = None

    def on_executed(self, event: trace.Executed) -> None:
        self._writes.append(event)

    def _require_capacity(self, event: trace.CapacityProbed, message: str, detail: str) -> None:
        record = self.ledger.requests[event.request]
        stored = self.ledger.stored_since(event.began_at)
        if not all(page.last.belongs_to(record.text) for page in stored):
            self.exempt("late stores of an earlier request took room in the host tier")
            return
        self.exercised = True
        probe = [e for e in self._writes if e.operation.launched_at > event.began_at]
        targets = [start for executed in probe for start, _ in executed.writes]
        last = record.prompt_tokens - 2  # the end of its last whole block
        if not any(
            page.last.position == last and page.last.belongs_to(record.text)
            for page in self.ledger.stored
        ):
            self.fail(message, None, detail=detail)
        elif len(set(targets)) < len(targets):
            # Either it has displaced itself, or that was a staging buffer. Its replay will tell.
            self._if_not_hit = message, detail

    def on_looked_up(self, event: trace.LookedUp) -> None:
        if self._if_not_hit and isinstance(event.hit_tokens, int):
            (message, detail), self._if_not_hit = self._if_not_hit, None
            if event.local_tokens + event.hit_tokens < event.num_tokens - 1:
                self.fail(message, None, detail=detail)


class LookupRepeatable(_HostCapacity):
    """Calling `get_num_new_matched_tokens` repeatedly, or for a request that is never scheduled,
    leaves no entry of the CPU tier pinned."""

    name, consequence = "lookup-repeatable", "leak"
    requires = HOST_TIER

    def on_capacity_probed(self, event: trace.CapacityProbed) -> None:
        if self.ledger.unused_hits:
            message = "after hits that were never loaded, part of the CPU tier stays pinned"
            self._require_capacity(event, message, "")


class NoLeakAtRest(_HostCapacity):
    """An idle engine keeps no request, no GPU block and no pinned entry of the CPU tier. No copy
    runs after shutdown. After an engine is killed, the next engine removes or reuses its shared
    memory. If an idle connector refuses `reset_cache`, the finding is a warning, because a pinned
    entry is the usual cause."""

    name, consequence = "no-leak-at-rest", "leak"
    requires = Requirement("a CPU tier that can be probed")
    _shut_down = False

    @property
    def _has_a_tier(self) -> bool:
        """Whether there is a tier that must be probed too before the rule counts as held."""
        return bool(self.ledger.engine) and "prefill-decode" not in self.ledger.subject.capabilities

    def on_rested(self, event: trace.Rested) -> None:
        self.exercised = not self._has_a_tier
        if event.requests:
            self.fail(
                f"the idle engine still keeps {', '.join(event.requests)}", None, detail="request"
            )
        elif event.after_waking:
            self.fail(
                f"the idle engine never frees {event.after_waking} of its blocks",
                None,
                detail="blocks",
            )

    def on_capacity_probed(self, event: trace.CapacityProbed) -> None:
        if not self.ledger.unused_hits:
            message = "with nothing in flight, part of the CPU tier stays pinned"
            self._require_capacity(event, message, "pins")

    def on_reset_probed(self, event: trace.ResetProbed) -> None:
        self.exercised = True
        if not event.was_refused:
            return
        self.fail(
            "with nothing in flight, the connector refuses a reset that a new connector accepts",
            None,
            "a block may still be pinned; after a weight update, its old KV would stay",
            latent=True,
            detail="reset",
        )

    def on_left_behind(self, event: trace.LeftBehind) -> None:
        if event.sizes:
            message = (
                f"a killed engine left {sum(event.sizes)} bytes in /dev/shm, which only its "
                "shutdown removes, and the next engine did not take them over"
            )
            self.fail(message, None, detail="shared memory")

    def on_shut_down(self, event: trace.ShutDown) -> None:
        self._shut_down = True
        self.exercised |= not self._has_a_tier
        if not self.exercised:
            self.exempt("the connector's own tier was not probed for leaks")
        for thread in event.threads:
            if not thread.is_daemon:
                message = f"shutdown left thread {thread.name} running, and it is no daemon"
                self.fail(
                    message,
                    None,
                    "the process cannot exit until it ends",
                    latent=True,
                    detail="thread",
                )

    def on_stored(self, event: trace.Stored | trace.Loaded) -> None:
        if self._shut_down:
            message = f"block {event.block} was accessed after shutdown had returned"
            self.fail(message, event.operation.site, f"by {event.operation}", detail="late access")

    on_loaded = on_stored


class DevicePortable(Checker):
    """On an NPU, the connector calls only those CUDA functions that vllm-ascend maps to
    `torch.npu`."""

    name, consequence = "device-portable", "crash"
    requires = Requirement("an NPU")

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self.exercised |= self.ledger.device_type != "cuda"

    def on_not_portable(self, event: trace.NotPortable) -> None:
        self.fail(f"{event.call} does not exist on this device", event.site)


class NoCrashOnLegalInput(Checker):
    """No legal sequence of calls from the engine makes the code under test raise an exception or
    die. With `--against`, the code also starts with every set-up that the base starts with. If the
    code logs and swallows an exception that only a bug explains, such as a `TypeError`, the finding
    is a warning."""

    name, consequence = "no-crash-on-legal-input", "crash"
    # Not `KeyError`, which is a common way to find that something has been evicted.
    _OF_BUGS = (TypeError, AttributeError, NameError, IndexError, ZeroDivisionError)

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self.exercised = True

    def on_crashed(self, event: trace.Crashed) -> None:
        if self.ledger.excuse_for(event):
            return
        error = event.error
        detail = f"{type(error).__name__}{AT}{source.statement_of(error)}"
        message = f"the subject raised {describe(error)}"
        self.fail(
            message, event.site, source.stack_of(error) or _stack_at(event.site), detail=detail
        )

    def on_error_logged(self, event: trace.ErrorLogged) -> None:
        if isinstance(error := event.error, self._OF_BUGS) and not source.is_deliberate(error):
            self.fail(
                f"the subject raised {describe(error)}, logged it and went on",
                event.site,
                source.stack_of(error),
                latent=True,
                detail=f"logged {type(error).__name__}{AT}{source.statement_of(error)}",
            )

    def on_newly_refused(self, event: trace.NewlyRefused) -> None:
        error = event.error
        self.fail(
            f"the base starts with this set-up, and the subject does not: {event.reason}",
            source.blame(error) if error else None,
            (source.stack_of(error) if error else "") + _IF_MEANT,
            detail=f"{REFUSAL}{AT}{source.statement_of(error) if error else event.reason}",
        )
