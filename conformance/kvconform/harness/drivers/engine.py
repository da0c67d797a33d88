"""Drives an engine, for the `lifecycle` and `stores` suites."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvconform import trace
from kvconform.cases.actions import (
    Abort,
    Damage,
    Evict,
    FailLoad,
    FailStore,
    Reset,
    Restart,
    Step,
    Submit,
    Wait,
)
from kvconform.core.setups import EngineSetup
from kvconform.harness.drivers.driver import STEP_SECONDS, Driver, NotApplicable, stall_seconds
from kvconform.model.fingerprints import Tenant, Text, own_tokens
from kvconform.protocols import Bench, Prompt, Subject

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
        self._salt = bench.prompt_salt
        self._outputs_seen = 0
        self._saw_failure = False
        self._last_hit = 0
        bench.trace.subscribe(self)
        self._engine = subject.engine(setup, bench)

    @property
    def live(self) -> list[str]:
        return [name for name, request in self.requests.items() if request.live]

    @property
    def can_fail_loads(self) -> bool:
        # Only block ids can say that a synchronous load failed, and only for a single group.
        if self.setup.sync_load:
            return "sync-load-failure" in self.subject.capabilities and len(self.setup.groups) == 1
        return "load-failure" in self.subject.capabilities

    def state(self) -> dict[str, Any]:
        return super().state() | {"live": self.live, "loading": self.loading}

    def _has_work(self) -> bool:
        return self._engine.has_work()

    def on_granted(self, event: trace.Granted) -> None:
        self.stats["loads"] += event.external_tokens > 0
        self._last_hit = event.local_tokens + event.external_tokens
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

    def _tokens_of(self, action: Submit, salt: str, known: Text | None) -> list[int]:
        length = self.setup.max_model_len + 1 + self.setup.draft_tokens
        tokens = own_tokens(salt + action.request, length)
        if action.prefix is None:
            return tokens
        base = known.tokens if known else own_tokens(salt + action.prefix, length)
        shared = length if action.shared is None else action.shared
        rejoins = length if action.differs_for is None else shared + action.differs_for
        return base[:shared] + tokens[shared:rejoins] + base[rejoins:]

    def _tenant_of(self, action: Submit) -> Tenant:
        return Tenant(action.salt, action.adapter, action.image if self.setup.multimodal else None)

    def _text_of(self, action: Submit) -> Text:
        name, tenant = action.request, self._tenant_of(action)
        known = None if action.prefix is None else self.bench.model.texts.get(action.prefix)
        plain = None
        if self._salt and self.setup.draft_tokens:
            plain = Text(name, self._tokens_of(action, "", known and known.plain), tenant)
        tokens = self._tokens_of(action, self._salt, known)
        return Text(name, tokens, tenant, plain, self.bench.model.nonce)

    def submit(self, action: Submit) -> None:
        length = self.setup.max_model_len
        if action.request in self.requests:
            raise NotApplicable("the name is taken")
        if action.tokens >= length:
            raise NotApplicable(f"the prompt leaves no room in max_model_len {length}")
        text = self._text_of(action)
        self.bench.model.add_text(text)
        max_tokens = min(action.max_tokens, length - action.tokens)
        self.requests[action.request] = Request(action)
        self.bench.trace.emit(
            trace.Submitted(action.request, text, action.tokens, max_tokens, action.skips_cache)
        )
        stop_token = text.tokens[action.tokens + max_tokens - 1] if action.stops else None
        prompt = Prompt(
            action.request,
            text.tokens[: action.tokens],
            max_tokens,
            action.priority,
            action.salt,
            action.adapter,
            action.skips_cache,
            stop_token,
            text.tenant.image,
            action.engine % self.setup.engines,
        )
        self._engine.submit(prompt)

    def step(self, action: Step) -> None:
        for _ in range(action.times):
            # The real loop sleeps when there is no work. Stepping on would hide a connector
            # that forgets to keep the engine awake.
            if self._engine.has_work():
                self._step()

    def wait(self, action: Wait) -> None:
        if not self.can_wait:
            raise NotApplicable("a thread or the compute stream is held, and timeouts would fire")
        for _ in range(action.seconds):
            if self._engine.has_work():
                self._step(seconds=1)

    @property
    def can_wait(self) -> bool:
        return not {"thread", "compute"}.intersection(self.held)

    def _step(self, aborting: str | None = None, seconds: float = STEP_SECONDS) -> None:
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
        self.pause(polled=True, seconds=seconds)

    def abort(self, action: Abort) -> None:
        if action.request not in self.live:
            raise NotApplicable("there is no such unfinished request")
        self.requests[action.request].live = False
        if action.mid_step:
            self._step(aborting=action.request)
        self._engine.abort(action.request, action.error)

    def reset(self, action: Reset) -> None:
        if action.external and "external-reset" not in self.subject.capabilities:
            raise NotApplicable("the subject lacks the capability external-reset")
        if action.external and self.setup.engines > 1:
            raise NotApplicable("it would empty the store under the other engine")
        self.bench.trace.emit(trace.CacheReset(action.external))
        # Emptying both tiers is how vLLM follows a weight update, so older KV is wrong from now.
        # A disk tier is meant to survive a reset.
        if (
            self._engine.reset(action.external, action.running)
            and action.external
            and not self.setup.disk_tier
        ):
            self.bench.model.epoch += 1

    def fail_load(self, action: FailLoad) -> None:
        if not self.can_fail_loads:
            raise NotApplicable("the subject lacks the capability load-failure in this set-up")
        (self.subject.fail_loads or self.bench.device.fail_next_load)(True)
        self.load_will_fail = True

    def fail_store(self, action: FailStore) -> None:
        stores = [store for store in self.bench.stores if store.fail_next_put is not None]
        if not stores:
            raise NotApplicable("the subject has no store whose puts can fail")
        stores[0].fail_next_put = True

    def evict(self, action: Evict | Damage) -> None:
        if not sum(getattr(store, action.name)(action.every) for store in self.bench.stores):
            raise NotApplicable("no store behind the connector holds anything")

    damage = evict

    def restart(self, action: Restart) -> None:
        self.stop_interfering()
        self._run_until_idle()
        self._engine.shutdown()
        self.pause(polled=False)
        self.bench.trace.emit(trace.Restarted())
        assert self.subject.engine
        self._engine = self.subject.engine(self.setup, self.bench)

    def _end_hooked_failures(self) -> None:
        if self.subject.fail_loads and self.load_will_fail:
            self.load_will_fail = False
            self.subject.fail_loads(False)

    def stop_interfering(self) -> None:
        self._end_hooked_failures()
        for store in self.bench.stores:
            if store.fail_next_put:
                store.fail_next_put = False
                self.unmet.append("fail_store met no store")
        super().stop_interfering()

    def _run_until_idle(self) -> None:
        prefill_steps = self.setup.max_model_len // self.setup.longest_chunk
        patience = _STALL_STEPS + prefill_steps * self.setup.max_running
        idle_steps = 0
        while self._engine.has_work() and idle_steps < patience:
            seen = self._outputs_seen
            self._step(seconds=stall_seconds(max(0, idle_steps - prefill_steps)))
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
        tenant = self.bench.model.texts[prefix].tenant if prefix else Tenant()
        # Built unchecked: these names may be longer than a case's.
        fields = {"request": name, "tokens": tokens, "max_tokens": max_tokens, "prefix": prefix}
        self.submit(Submit.model_construct(None, **tenant._asdict(), **fields))
        self._run_until_idle()

    def audit(self) -> None:
        if "prefill-decode" in self.subject.capabilities:
            return  # nothing is kept, and every request has read what it was sent
        lengths = {}
        for name, request in self.requests.items():
            # Going past the output also reaches whatever was stored for steps still in flight.
            tokens = request.submitted.tokens + len(request.output) + self.setup.alignment + 1
            lengths[name] = min(tokens, self.setup.max_model_len - 1)
        asked: set[int] = set()
        for name in sorted(lengths, key=lambda name: -lengths[name]):
            self._read_back(name, lengths[name], asked)
        self._probe_capacity()

    def _read_back(self, name: str, tokens: int, asked: set[int]) -> None:
        """Ask for ever shorter prefixes, until each page that can be hit has been read."""
        setup, hashes = self.setup, self.bench.model.texts[name].hashes
        prompt = self.requests[name].submitted.tokens
        reach = min((1 if g.state else g.window or tokens for g in setup.groups), default=tokens)
        while tokens > setup.hit_unit and hashes[tokens - 1] not in asked:
            self._last_hit = 0
            self._engine.reset(external=False, running=False)
            self._probe(f"(replay of {name}, {tokens} tokens)", tokens, 1, prefix=name)
            # A hit reads only its window, or its one state, so what lies before is still unread.
            shorter = min(tokens - 1, self._last_hit - reach + 1)
            if self.subject.keeps_state and tokens > prompt:
                shorter = max(shorter, prompt)  # some connectors hit only whole prompts
            asked.update(hashes[max(shorter, 0) : tokens])
            tokens = shorter

    def _probe_capacity(self) -> None:
        setup = self.setup
        stores_eagerly = "host-tier" in self.subject.capabilities and not setup.lazy
        is_plain = not (setup.has_state or setup.draft_tokens or setup.disk_tier or setup.ranks > 1)
        if not (stores_eagerly and is_plain and setup.eviction == "lru" and self.stats["stores"]):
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
