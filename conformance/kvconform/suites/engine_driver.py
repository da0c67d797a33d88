"""Drives an engine, for the `lifecycle` and `stores` suites."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from kvconform import trace
from kvconform.actions import Abort, Evict, FailLoad, FailStore, Reset, Step, Submit
from kvconform.fingerprints import Text, own_tokens
from kvconform.protocols import Bench, StoreFaults, Subject
from kvconform.setups import EngineSetup
from kvconform.suites.driver import Driver, NotApplicable, stall_seconds

_STALL_STEPS = 200
_WAKE_UP_STEPS = 6


@dataclass
class Request:
    submitted: Submit
    output: list[int] = field(default_factory=list)
    live: bool = True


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
        self._salt = secrets.token_hex(8) if subject.keeps_state else ""
        self._outputs_seen = 0
        self._saw_failure = False
        bench.trace.subscribe(self)
        self._engine = subject.engine(setup, bench)

    @property
    def live(self) -> list[str]:
        return [name for name, request in self.requests.items() if request.live]

    @property
    def can_fail_loads(self) -> bool:
        # A synchronous load has no way to fail but to raise.
        return "load-failure" in self.subject.capabilities and not self.setup.sync_load

    def on_granted(self, event: trace.Granted) -> None:
        self.stats["loads"] += event.external_tokens > 0
        if event.external_tokens and event.is_async:
            self.loading.append(event.request)
        elif event.external_tokens and self.load_will_fail:
            self.bench.model.judges_by_tokens = True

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
        length = self.setup.max_model_len
        if action.request in self.requests:
            raise NotApplicable("the name is taken")
        if action.tokens >= length:
            raise NotApplicable(f"the prompt leaves no room in max_model_len {length}")
        texts = self.bench.model.texts
        tokens = own_tokens(self._salt + action.request, length + 1)
        if action.prefix is not None:
            known = texts.get(action.prefix)
            base = known.tokens if known else own_tokens(self._salt + action.prefix, length + 1)
            shared = len(base) if action.shared is None else action.shared
            tokens = base[:shared] + tokens[shared:]
        text = texts[action.request] = Text(action.request, tokens)
        max_tokens = min(action.max_tokens, length - action.tokens)
        self.requests[action.request] = Request(action)
        self.bench.trace.emit(trace.Submitted(action.request, text, action.tokens, max_tokens))
        self._engine.submit(action.request, tokens[: action.tokens], max_tokens, action.priority)

    def step(self, action: Step) -> None:
        for _ in range(action.times):
            # The real loop sleeps when there is no work. Stepping on would hide a connector
            # that forgets to keep the engine awake.
            if self._engine.has_work():
                self._step()

    def _step(self, aborting: str | None = None, idle_steps: int = 0) -> None:
        self.stats["steps"] += 1
        for output in self._engine.step(aborting):
            request = self.requests[output.request]
            request.output += output.new_tokens
            request.live &= not output.finished
            self._outputs_seen += 1
            start = request.submitted.tokens
            expected = self.bench.model.texts[output.request].tokens[start:]
            if request.output != expected[: len(request.output)]:
                self.bench.trace.emit(self.bench.model.explain_wrong_token(output.request))
        if self._saw_failure:
            self._saw_failure = False
            self._end_hooked_failures()
        self.pause(polled=True, seconds=stall_seconds(idle_steps))

    def abort(self, action: Abort) -> None:
        if action.request not in self.live:
            raise NotApplicable("there is no such unfinished request")
        self.requests[action.request].live = False
        if action.mid_step:
            self._step(aborting=action.request)
        self._engine.abort(action.request)

    def reset(self, action: Reset) -> None:
        if action.external and "external-reset" not in self.subject.capabilities:
            raise NotApplicable("the subject lacks the capability external-reset")
        self.bench.trace.emit(trace.CacheReset(action.external))
        # Emptying both tiers is how vLLM follows a weight update, so older KV is wrong from now.
        if self._engine.reset(action.external, action.running) and action.external:
            self.bench.model.epoch += 1

    def fail_load(self, action: FailLoad) -> None:
        if not self.can_fail_loads:
            raise NotApplicable("the subject lacks the capability load-failure in this set-up")
        if action.lasting:
            self._remote_store().failure_lasts = True
        (self.subject.fail_loads or self.bench.device.fail_next_load)(True)
        self.load_will_fail = True

    def _remote_store(self) -> StoreFaults:
        if "remote-store" not in self.subject.capabilities:
            raise NotApplicable("the subject lacks the capability remote-store")
        return self.bench.faults

    def fail_store(self, action: FailStore) -> None:
        self._remote_store().fail_next_put = True

    def evict(self, action: Evict) -> None:
        if not self._remote_store().evict(action.every):
            raise NotApplicable("the store is empty")

    def _end_hooked_failures(self) -> None:
        if self.subject.fail_loads and self.load_will_fail:
            self.load_will_fail = False
            self.subject.fail_loads(False)

    def stop_interfering(self) -> None:
        self._end_hooked_failures()
        if self.bench.faults.fail_next_put:
            self.bench.faults.fail_next_put = False
            self.unmet.append("fail_store met no store")
        super().stop_interfering()

    def _run_until_idle(self) -> None:
        prefill_steps = self.setup.max_model_len // self.setup.token_budget
        patience = _STALL_STEPS + prefill_steps * self.setup.max_running
        idle_steps = 0
        while self._engine.has_work() and idle_steps < patience:
            seen = self._outputs_seen
            self._step(idle_steps=max(0, idle_steps - prefill_steps))
            idle_steps = idle_steps + 1 if self._outputs_seen == seen else 0
        if self._engine.has_work() or self.live:
            stuck = sorted({*self.live, *self._engine.requests()})
            self.bench.trace.emit(trace.Stalled(stuck, idle_steps))
            self._checkpoint()

    def drain(self) -> None:
        self._run_until_idle()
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

    def _probe(self, name: str, tokens: int, max_tokens: int, prefix: str | None = None) -> None:
        # Built unchecked: these names may be longer than a case's.
        fields = {"request": name, "tokens": tokens, "max_tokens": max_tokens, "prefix": prefix}
        self.submit(Submit.model_construct(None, **fields))
        self._run_until_idle()

    def audit(self) -> None:
        probes: dict[int, tuple[str, int]] = {}
        for name, request in self.requests.items():
            prompt = request.submitted.tokens
            # Going past the output also reaches whatever was stored for steps still in flight.
            for tokens in (prompt, prompt + len(request.output) + self.setup.alignment + 1):
                tokens = min(tokens, self.setup.max_model_len - 1)
                if tokens >= self.setup.largest_block:
                    text = self.bench.model.texts[name]
                    probes.setdefault(text.hashes[tokens - 1], (name, tokens))
        if not any(group.window for group in self.setup.groups):
            # Under full attention a longer prompt reads back all that its own prefixes would.
            for name, tokens in list(probes.values()):
                for prefix_hash in self.bench.model.texts[name].hashes[: tokens - 1]:
                    probes.pop(prefix_hash, None)
        for name, tokens in probes.values():
            self._engine.reset(external=False, running=False)
            self._probe(f"(replay of {name}, {tokens} tokens)", tokens, 1, prefix=name)
        self._probe_capacity()

    def _probe_capacity(self) -> None:
        setup = self.setup
        stores_eagerly = "host-tier" in self.subject.capabilities and not setup.lazy
        if not stores_eagerly or setup.eviction != "lru" or not self.stats["stores"]:
            return
        segments = setup.host_blocks // setup.blocks_for(setup.alignment)
        tokens = segments * setup.alignment + 1
        # Its few decode steps flush stores that trail compute, and must not fill another block.
        if segments and tokens + 2 < setup.max_model_len and setup.alignment > 3:
            began_at = self.bench.trace.now
            self._probe("(capacity probe)", tokens, max_tokens=2)
            self.bench.trace.emit(trace.CapacityProbed("(capacity probe)", began_at))

    def close(self) -> None:
        self._engine.shutdown()
        self._note_shutdown()
