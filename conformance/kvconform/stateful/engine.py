"""The machines that drive an engine: a scheduler and a worker, with the connector between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, initialize, invariant, multiple, precondition, rule

from kvconform.cases import actions
from kvconform.coverage.events import Event
from kvconform.protocols import Mishap, Side
from kvconform.search.generators.scenario import UNTIL_IDLE, WAITS
from kvconform.stateful.machine import Machine, offers
from kvconform.stateful.strategies import (
    first_prompt_lengths,
    output_lengths,
    prompt_lengths,
    request_options,
    schedules,
    setups,
)
from kvconform.trace import IoKind

_STEP_COUNTS = (1, 1, 1, 1, 1, 2, 3, 5, 12)
step_counts = st.sampled_from(_STEP_COUNTS)
# Hypothesis weighs all rules alike, and an engine needs more steps than anything else.
steps_after = st.sampled_from((0, *_STEP_COUNTS))
seldom = st.sampled_from((False, False, True))
_NEW_REQUEST: dict[str, Any] = {
    "max_tokens": output_lengths,
    "options": request_options,
    "steps": steps_after,
    "then_abort": seldom,
}
_RELATED_REQUEST = {**_NEW_REQUEST, "offload": st.booleans()}


class Request(NamedTuple):
    name: str
    tokens: int
    max_tokens: int


class _EngineMachine(Machine):
    checked_by_name = ("tail-stored-once",)
    requests: Bundle[Request] = Bundle("requests")

    @invariant()
    def tail_stored_once(self) -> None:
        """The window before a prompt's end is stored once, also if its prefill is aborted."""
        __tracebackhide__ = True
        self.check("tail-stored-once")

    @initialize(
        target=requests,
        setup=setups,
        schedule=schedules,
        prompts=first_prompt_lengths(),
        offload=st.booleans(),
    )
    def start(  # type: ignore[override]
        self,
        setup: dict[str, Any],
        schedule: Sequence[int] = (),
        prompts: Sequence[int] = (),
        offload: bool = False,
    ) -> Any:
        """Hypothesis turns many rules off in each example, so every one begins with prompts."""
        super().start(setup, schedule)
        first = [self.submit(tokens) for tokens in prompts]
        if offload:
            self.offload()
        return multiple(*first)

    def submit(
        self,
        tokens: int,
        max_tokens: int = 1,
        prefix: Request | None = None,
        options: Mapping[str, Any] | None = None,
        offload: bool = False,
        steps: int = 0,
        then_abort: bool = False,
        **fields: Any,
    ) -> Request:
        """`options` and `fields` alike are further arguments of a case's `submit`. A load or a
        prefill is over too soon for the rule `abort` to meet many, hence `then_abort`."""
        if offload:
            self.offload()
        tokens = min(tokens, self.setup.max_model_len - 1)
        request = Request(self.generator.new_name(), tokens, max_tokens)
        self.apply(
            actions.Submit(
                request=request.name,
                tokens=tokens,
                max_tokens=max_tokens,
                prefix=prefix.name if prefix else None,
                **(options or {}),
                **fields,
            )
        )
        self.step(steps)
        if then_abort:
            self.abort(request)
        return request

    def offload(self) -> None:
        """Lets all requests finish, and leaves their KV in the external cache only."""
        self.apply(UNTIL_IDLE)
        self.reset()

    @rule(target=requests, tokens=prompt_lengths, **_NEW_REQUEST)
    def new_prompt(self, tokens: int, **request: Any) -> Request:
        return self.submit(tokens, **request)

    @rule(target=requests, earlier=requests, **_RELATED_REQUEST)
    def same_prompt(self, earlier: Request, **request: Any) -> Request:
        return self.submit(earlier.tokens, prefix=earlier, **request)

    @rule(target=requests, earlier=requests, added=st.integers(1, 9), **_RELATED_REQUEST)
    def follow_up(self, earlier: Request, added: int, **request: Any) -> Request:
        """The next turn of a conversation: the earlier prompt, its output, and more."""
        return self.submit(earlier.tokens + earlier.max_tokens + added, prefix=earlier, **request)

    @rule(
        target=requests,
        earlier=requests,
        tokens=prompt_lengths,
        shared=prompt_lengths,
        differs_for=st.sampled_from((None, None, None, 1)),
        **_RELATED_REQUEST,
    )
    def fork(self, earlier: Request, tokens: int, shared: int, **request: Any) -> Request:
        return self.submit(tokens, prefix=earlier, shared=shared, **request)

    @precondition(lambda self: self.view.sessions)
    @rule(index=st.integers(0, 3), tokens=st.integers(1, 12), steps=steps_after)
    def stream_more_input(self, index: int, tokens: int, steps: int = 0) -> None:
        """To one of the sessions that wait for it."""
        session = self.view.sessions[index % len(self.view.sessions)]
        self.apply(actions.Append(request=session, tokens=tokens))
        self.step(steps)

    @rule(times=step_counts)
    def step(self, times: int = 1) -> None:
        if times:
            self.apply(actions.Step(times=times))

    @rule(event=st.sampled_from(get_args(Event)))
    def step_until(self, event: Event) -> None:
        """Steps until that event has happened to some request, or the engine is idle."""
        for _ in range(UNTIL_IDLE.times // 2):
            self.step()
            if event in self.view.events or self.view.idle:
                return

    @rule(request=requests, mid_step=seldom, error=seldom, steps=steps_after)
    def abort(
        self, request: Request, mid_step: bool = False, error: bool = False, steps: int = 0
    ) -> None:
        """With `mid_step`, the abort arrives during a forward pass."""
        self.apply(actions.Abort(request=request.name, mid_step=mid_step, error=error))
        self.step(steps)

    @rule(running=seldom)
    def reset(self, running: bool = False) -> None:
        """Of the device's prefix cache. vLLM refuses while blocks are in use, unless `running`."""
        self.apply(actions.Reset(running=running))


class StoresMachine(_EngineMachine):
    """Long prompts in chunked prefill, with room for everything, to see which pages get stored."""

    suite, step_count = "stores", 9


class LifecycleMachine(_EngineMachine):
    """Requests arrive, share prefixes, and are preempted and aborted in a small and busy engine,
    whose loads and stores may fail."""

    suite, step_count = "lifecycle", 25
    _was_restarted = False

    @precondition(lambda self: "external-reset" in self.generator.subject.capabilities)
    @rule(running=seldom)
    def reset_both_tiers(self, running: bool = False) -> None:
        """As after a weight update, so that all older KV is wrong from now on."""
        self.apply(actions.Reset(external=True, running=running))

    @precondition(offers("fail_load"))
    @rule(lasts=seldom)
    def fail_next_load(self, lasts: bool = False) -> None:
        self.apply(actions.FailLoad(lasts=lasts))

    @precondition(offers("fail_store"))
    @rule()
    def fail_next_store(self) -> None:
        self.apply(actions.FailStore())

    @precondition(offers("evict"))
    @rule(every=st.sampled_from((1, 2, 3, 5)), stays_listed=st.booleans())
    def lose_objects(self, every: int = 1, stays_listed: bool = False) -> None:
        """The store behind the connector drops every Nth object, or can no longer read it."""
        self.apply((actions.Damage if stays_listed else actions.Evict)(every=every))

    @precondition(offers("io_error"))
    @rule(of=st.sampled_from(get_args(IoKind)), nth=st.integers(1, 4))
    def fail_one_call(self, of: IoKind, nth: int = 1) -> None:
        self.apply(actions.IoError(of=of, nth=nth))

    @precondition(offers("outage"))
    @rule(of=st.sampled_from(get_args(IoKind)), seconds=st.sampled_from(WAITS))
    def fail_all_calls_for_a_time(self, of: IoKind, seconds: int = 1) -> None:
        self.apply(actions.Outage(of=of, seconds=seconds))

    @precondition(lambda self: offers("soak")(self) and not self.view.stats.get("soaks"))
    @rule()
    def soak(self) -> None:
        self.apply(actions.Soak())

    @precondition(lambda self: offers("restart")(self) and not self._was_restarted)
    @rule()
    def restart(self) -> None:
        """Once, since each takes as long as a whole example."""
        self._was_restarted = True
        self.apply(actions.Restart())

    @precondition(lambda self: offers("kill")(self) and not self._was_restarted)
    @rule()
    def kill_and_restart(self) -> None:
        self._was_restarted = True
        self.apply(actions.Kill())

    @precondition(offers("pause"))
    @rule(sleeps=st.booleans(), steps=steps_after)
    def pause_and_resume(self, sleeps: bool = False, steps: int = 0) -> None:
        """With transfers in flight. An engine that `sleeps` loses the KV on its device."""
        self.apply(actions.Sleep() if sleeps else actions.Pause())
        self.step(steps)
        self.apply(actions.Resume())

    @precondition(offers("stall"))
    @rule(side=st.sampled_from(get_args(Side)), seconds=st.sampled_from(WAITS))
    def stall_one_side(self, side: Side, seconds: int = 1) -> None:
        self.apply(actions.Stall(side=side, seconds=seconds))

    @precondition(offers("disconnect"))
    @rule(seconds=st.sampled_from(WAITS))
    def disconnect(self, seconds: int = 1) -> None:
        self.apply(actions.Disconnect(seconds=seconds))

    @precondition(offers("fail_message"))
    @rule(
        how=st.sampled_from(get_args(Mishap)), nth=st.integers(1, 4), seconds=st.sampled_from(WAITS)
    )
    def fail_a_message(self, how: Mishap, nth: int = 1, seconds: int = 1) -> None:
        self.apply(actions.FailMessage(how=how, nth=nth, seconds=seconds))

    @precondition(offers("corrupt_transfer"))
    @rule()
    def corrupt_next_transfer(self) -> None:
        self.apply(actions.CorruptTransfer())

    @precondition(lambda self: offers("retry")(self) and self.view.live)
    @rule(keeps_first=st.booleans(), steps=steps_after)
    def retry_the_last_request(self, keeps_first: bool = False, steps: int = 0) -> None:
        self.apply(actions.Retry(request=self.view.live[-1], keeps_first=keeps_first))
        self.step(steps)

    @precondition(offers("wait"))
    @rule(seconds=st.sampled_from(WAITS))
    def wait(self, seconds: int = 1) -> None:
        """On the virtual clock, so that leases run out."""
        self.apply(actions.Wait(seconds=seconds))
