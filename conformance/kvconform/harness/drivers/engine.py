"""Drives an engine, for the `lifecycle` and `stores` suites."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from kvconform import trace
from kvconform.cases.actions import (
    Abort,
    Append,
    CorruptTransfer,
    Disconnect,
    Evict,
    FailLoad,
    FailMessage,
    FailStore,
    Fault,
    IoError,
    Kill,
    Outage,
    Pause,
    Reset,
    Restart,
    Resume,
    Retry,
    Soak,
    Stall,
    Step,
    Submit,
    Wait,
)
from kvconform.core.setups import EngineSetup
from kvconform.harness.drivers.audit import Audit
from kvconform.harness.drivers.driver import STEP_SECONDS, Driver, NotApplicable, stall_seconds
from kvconform.harness.drivers.pausing import Pausing
from kvconform.harness.drivers.prompts import Prompts
from kvconform.harness.drivers.soak import soak
from kvconform.harness.unclean_exit import UncleanExit
from kvconform.protocols import (
    Bench,
    CountedEngine,
    PairOfEngines,
    PausableEngine,
    SimulatedSession,
    StoreFaults,
    StreamingEngine,
    Subject,
)
from kvconform.rules.tier.model import TierModel

_STALL_STEPS = 200
_WAKE_UP_STEPS = 6


@dataclass
class Request:
    submitted: Submit
    """For a session, with the tokens of all its turns so far."""
    output: list[int] = field(default_factory=list)
    live: bool = True
    is_open: bool = False
    """A session that nobody has ended. While it is not live, it waits for input."""

    @property
    def length(self) -> int:
        return self.submitted.tokens + len(self.output)


class EngineDriver(Driver):
    def __init__(
        self, subject: Subject, bench: Bench, checkpoint: Callable[[], None], setup: EngineSetup
    ) -> None:
        super().__init__(subject, bench, checkpoint)
        assert subject.engine
        self.setup = setup
        self.requests: dict[str, Request] = {}
        self.loading: list[str] = []
        self.load_will_fail = False
        self.pausing: Pausing | None = None
        self._earlier_turns: dict[str, Request] = {}
        self._prompts = Prompts(setup, bench)
        self._outputs_seen = 0
        self._saw_failure = False
        self._reads_may_fail = self._has_loaded_synchronously = False
        self.io = cast(SimulatedSession, bench.device).io if bench.detects_races else None
        bench.trace.subscribe(self)
        self._engine = subject.engine(setup, bench)

    @property
    def live(self) -> list[str]:
        return [name for name, request in self.requests.items() if request.live]

    @property
    def waiting_sessions(self) -> list[str]:
        return [name for name, r in self.requests.items() if r.is_open and not r.live]

    @property
    def fallible_stores(self) -> list[StoreFaults]:
        return [store for store in self.bench.stores if store.fail_next_put is not None]

    @property
    def why_a_load_must_not_fail(self) -> str | None:
        """vLLM recovers from a failed synchronous load only in the plainest engine. So until the
        connector is seen to load asynchronously, it could be blamed for the engine's fault."""
        setup = self.setup
        is_plain = len(setup.groups) == 1 and not (setup.async_scheduling or setup.draft_tokens)
        is_async = self.stats["loads"] and not self._has_loaded_synchronously
        if (
            is_plain
            or is_async
            or ("load-failure" in self.subject.capabilities and not setup.sync_load)
        ):
            return None
        return "a synchronous load can fail only with one group, and no step in flight"

    @property
    def may_write_files(self) -> bool:
        return self.subject.keeps_state or self.setup.disk_tier

    @property
    def can_sleep(self) -> bool:
        can_pause = "pause" in self.subject.capabilities
        return can_pause and cast(PausableEngine, self._engine).can_sleep

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "live": self.live,
            "loading": self.loading,
            "sessions": self.waiting_sessions,
        }

    def has_work(self) -> bool:
        return self._engine.has_work()

    def on_granted(self, event: trace.Granted) -> None:
        self.stats["loads"] += event.external_tokens > 0
        if event.external_tokens and event.is_async:
            self.loading.append(event.request)
        elif event.external_tokens:
            self._has_loaded_synchronously = True
            self.bench.model.judges_by_tokens |= self.load_will_fail or self._reads_may_fail

    def on_reported(self, event: trace.Reported) -> None:
        self.loading = [request for request in self.loading if request not in event.received]
        self._saw_failure |= bool(event.failed or event.invalid_blocks)

    def on_copy_failed(self, event: trace.CopyFailed) -> None:
        self.load_will_fail = False

    def on_stored(self, event: trace.Stored) -> None:
        self.stats["stores"] += 1

    def on_preempted(self, event: trace.Preempted) -> None:
        self.stats["preemptions"] += 1

    def submit(self, action: Submit) -> None:
        text = self._prompts.text_of(action)
        self.bench.model.add_text(text)
        prompt = self._prompts.prompt(action, text)
        is_idle = not (self.live or self.waiting_sessions or self.held or self.has_work())
        self.requests[action.request] = Request(action, is_open=action.streams)
        asks = action.tokens, prompt.max_tokens, action.skips_cache
        self.bench.trace.emit(trace.Submitted(action.request, text, *asks, is_idle))
        self._engine.submit(prompt)

    def append(self, action: Append) -> None:
        name, model = action.request, self.bench.model
        request, old = self.requests[name], model.texts[name]
        kept = request.length - 1
        # The audit asks for the old text too, since its last token may have been given a key.
        turn = f"{name} before token {kept + action.tokens}"
        model.texts[turn], self._earlier_turns[turn] = old, request
        model.add_text(text := self._prompts.continued(old, kept, turn))
        whole = request.submitted.model_copy(update={"tokens": kept + action.tokens})
        self.requests[name] = Request(whole, is_open=True)
        self.bench.trace.emit(trace.Appended(name, text, whole.tokens))
        prompt = self._prompts.prompt(whole, text)
        cast(StreamingEngine, self._engine).append(prompt._replace(tokens=prompt.tokens[kept:]))

    def step(self, action: Step) -> None:
        for _ in range(action.times):
            # The real loop sleeps when there is no work. Stepping on would hide a connector
            # that forgets to keep the engine awake.
            if self._engine.has_work():
                self._step()

    def wait(self, action: Wait) -> None:
        for _ in range(action.seconds):
            if self._engine.has_work():
                self._step(seconds=1, is_hindered=isinstance(action, Fault))

    def stall(self, action: Stall) -> None:
        pair = cast(PairOfEngines, self._engine)
        pair.stalled = action.side
        try:
            self.wait(action)
        finally:
            pair.stalled = None

    def retry(self, action: Retry) -> None:
        cast(PairOfEngines, self._engine).retry(action.request, action.keeps_first)

    def disconnect(self, action: Disconnect) -> None:
        self.bench.network.is_up = False
        try:
            self.wait(action)
        finally:
            self.bench.network.is_up = True

    def fail_message(self, action: FailMessage) -> None:
        network = self.bench.network
        network.mishap, network.exchanges_to_spare = action.how, action.nth - 1
        network.delay_seconds = action.seconds

    def corrupt_transfer(self, action: CorruptTransfer) -> None:
        self.bench.network.corrupts_next_transfer = True

    def _step(
        self, aborting: str | None = None, seconds: float = STEP_SECONDS, is_hindered: bool = False
    ) -> None:
        self.stats["steps"] += 1
        for output in self._engine.step(aborting):
            request = self.requests[output.request]
            was_live = request.live
            request.output += output.new_tokens
            request.live &= not output.finished
            if output.finished and len(request.output) < request.submitted.max_tokens:
                has_failed = request.length < self.setup.max_model_len
                request.is_open &= not has_failed
                if has_failed and was_live:
                    self.bench.trace.emit(trace.RequestFailed(output.request))
            self._outputs_seen += 1
            start = request.submitted.tokens
            expected = self.bench.model.texts[output.request].tokens[start:]
            if request.output != expected[: len(request.output)]:
                self.bench.trace.emit(self.bench.model.explain_wrong_token(output.request))
        if self._saw_failure:
            self._saw_failure = False
            self._end_hooked_failures()
        self.settle(polled=not is_hindered, seconds=seconds)
        if self.pausing:
            self.pausing.complete_if_idle()

    def abort(self, action: Abort) -> None:
        request = self.requests[action.request]
        request.live = request.is_open = False
        if action.mid_step:
            self._step(aborting=action.request)
        self._engine.abort(action.request, action.error)

    def reset(self, action: Reset) -> bool:
        self.bench.trace.emit(trace.CacheReset(action.external))
        succeeded = self._engine.reset(action.external, action.running)
        # Emptying both tiers is how vLLM follows a weight update, so older KV is wrong from now.
        # A disk tier is meant to survive a reset.
        if succeeded and action.external and not self.setup.disk_tier:
            self.bench.model.epoch += 1
        return succeeded

    def pause(self, action: Pause) -> None:
        self.pausing = Pausing(self._engine, action, self.reset)
        self.pausing.complete_if_idle()

    sleep = pause

    def resume(self, action: Resume) -> None:
        pausing, self.pausing = self.pausing, None
        if pausing:
            pausing.end()

    def fail_load(self, action: FailLoad) -> None:
        (self.subject.fail_loads or self.bench.device.fail_next_load)(True)
        self.load_will_fail = True
        if self.io:
            self.io.next_failed_load_lasts = action.lasts
        self._reads_may_fail |= action.lasts

    def io_error(self, action: IoError) -> None:
        assert self.io
        self.io.calls_to_spare[action.of], self._reads_may_fail = action.nth - 1, True

    def outage(self, action: Outage) -> None:
        assert self.io
        self.io.outage, self._reads_may_fail = action.of, True
        try:
            self.wait(action)
        finally:
            self.io.outage = None

    def soak(self, action: Soak) -> None:
        self.stats["soaks"] += 1
        self.bench.trace.emit(soak(self, cast(CountedEngine, self._engine).census))

    def fail_store(self, action: FailStore) -> None:
        self.fallible_stores[0].fail_next_put = True

    def evict(self, action: Evict) -> None:
        hit = [store for store in self.bench.stores if getattr(store, action.name)(action.every)]
        if not hit:
            raise NotApplicable("no store behind the connector holds anything")
        self._reads_may_fail = True
        if not all(store.is_expected for store in hit):
            self.bench.trace.emit(trace.IoFailed("files were removed or cut short"))

    damage = evict

    def restart(self, action: Restart) -> None:
        self._stop()
        self._start_again()

    def kill(self, action: Kill) -> None:
        unclean_exit = UncleanExit(self.bench)
        with unclean_exit.undoing_what_follows():
            self._stop()
        self._start_again()
        unclean_exit.report_what_is_left()

    def _stop(self) -> None:
        self.stop_interfering()
        self.run_until_idle()
        self._engine.shutdown()
        self.settle(polled=False)

    def _start_again(self) -> None:
        self.bench.trace.emit(trace.Restarted())
        assert self.subject.engine
        self._engine = self.subject.engine(self.setup, self.bench)

    def _end_hooked_failures(self) -> None:
        if self.subject.fail_loads and self.load_will_fail:
            self.load_will_fail = False
            self.subject.fail_loads(False)

    def stop_interfering(self) -> None:
        self._end_hooked_failures()
        self._disarm_the_network()
        if self.io and self.io.calls_to_spare:
            self.unmet.append("io_error met no such call")
            self.io.calls_to_spare.clear()
        for store in self.bench.stores:
            if store.fail_next_put:
                store.fail_next_put = False
                self.unmet.append("fail_store met no store")
        super().stop_interfering()

    def _disarm_the_network(self) -> None:
        network = self.bench.network
        if network.mishap:
            self.unmet.append("fail_message met no exchange")
        if network.corrupts_next_transfer:
            self.unmet.append("corrupt_transfer met no transfer")
        network.mishap, network.corrupts_next_transfer = None, False

    def _let_go_on(self) -> bool:
        """Ends sessions and a completed pause, and says whether the engine then has work."""
        for session in self.waiting_sessions:
            self.abort(Abort(request=session))
        if self.pausing:
            self.pausing.complete_if_idle()
            if self.pausing.is_complete:
                self.resume(Resume())
        return self._engine.has_work()

    def run_until_idle(self) -> None:
        prefill_steps = self.setup.max_model_len // self.setup.longest_chunk
        speed = self.stall_speed
        patience = _STALL_STEPS // speed + prefill_steps * self.setup.max_running
        idle_steps = 0
        while self._let_go_on() and idle_steps < patience:
            seen = self._outputs_seen
            self._step(seconds=stall_seconds(max(0, idle_steps - prefill_steps), speed))
            idle_steps = idle_steps + 1 if self._outputs_seen == seen else 0
        if self._engine.has_work() or self.live:
            stuck = sorted({*self.live, *self._engine.requests()})
            self.bench.trace.emit(trace.Stalled(stuck, idle_steps))
            self._checkpoint()

    def drain(self) -> None:
        self.run_until_idle()
        used = set(self._engine.used_blocks())
        never_freed = used.copy()
        if used:  # a leak, unless the connector only needed more steps and did not ask for them
            self.submit(Submit(request="(wake-up)", tokens=1, max_tokens=_WAKE_UP_STEPS))
            for _ in range(2 * _WAKE_UP_STEPS):
                self.step(Step())
                never_freed.intersection_update(self._engine.used_blocks())
        requests = sorted(self._engine.requests())
        self.bench.trace.emit(trace.Rested(requests, len(used), len(never_freed)))
        self._checkpoint()
        self.bench.trace.emit(trace.AuditBegan())

    def audit(self, tier: TierModel, limit: int | None) -> None:
        if "prefill-decode" not in self.subject.capabilities:  # a pair keeps nothing
            Audit(self, self._engine, tier).run(self.requests | self._earlier_turns, limit)

    def close(self) -> None:
        self._engine.shutdown()
        self._note_shutdown()
