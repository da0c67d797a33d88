"""Rules on what a connector tells the scheduler."""

from collections import Counter

from kvconform import trace
from kvconform.rules.checker import Checker, Requirement
from kvconform.rules.ledger import Grant

_IT_FAILS = "under vLLM's default kv_load_failure_policy, the request fails"


class LookupShape(Checker):
    """`get_num_new_matched_tokens` returns None, or a token count that fits in the rest of the
    request. It asks for an asynchronous load only if that count is above zero."""

    name, consequence = "lookup-shape", "crash"

    def on_looked_up(self, event: trace.LookedUp) -> None:
        self.exercised = True
        hit = event.hit_tokens
        if hit is None:
            return
        # A synchronous load must leave a token to compute in the same step.
        limit = event.num_tokens - event.local_tokens - (not event.is_async)
        if not hasattr(hit, "__index__") or not event.is_async <= hit <= limit:
            self.fail(
                f"the lookup of {event.request} ({event.num_tokens} tokens, {event.local_tokens} "
                f"of them local) answered ({hit!r}, {event.is_async!r})",
                event.site,
            )


class OneReleasePerRequest(Checker):
    """A finished request appears only once in `finished_sending` or `finished_recving`, after all
    of its transfers have ended, because the scheduler frees the request on the first report."""

    name, consequence = "one-release-per-request", "crash"
    requires = Requirement("a report on a finished request")

    def on_reported(self, event: trace.Reported) -> None:
        ledger = self.ledger
        reports = Counter([*event.received, *event.sent])
        for request in sorted(reports.keys() & ledger.finished.keys()):
            self.exercised = True
            if request in ledger.released or reports[request] > 1:
                self.fail(f"{request} was reported again after a report had freed it", event.site)
            elif request in event.sent and request in ledger.open_grants:
                message = f"{request} was reported sent, and so freed, with its load unreported"
                self.fail(message, event.site)


class RecvExactlyOnce(Checker):
    """Each asynchronous load appears in `finished_recving` exactly once, even if the load failed or
    its request was aborted."""

    name, consequence = "recv-exactly-once", "hang"
    requires = Requirement("an asynchronous load")

    def on_reported(self, event: trace.Reported) -> None:
        for request, count in sorted(Counter(event.received).items()):
            self.exercised = True
            grant = self.ledger.open_grants.get(request)
            if count > 1 or grant is None or not grant.is_async:
                message = f"{request} was reported received with no asynchronous load outstanding"
                self.fail(message, event.site, consequence="crash")

    def on_stalled(self, event: trace.Stalled) -> None:
        for grant in self.ledger.open_grants.values():
            if grant.is_async:
                self.fail(f"{grant.request}'s load was never reported received", None)


class SendOnlyIfHeld(Checker):
    """A request appears in `finished_sending` only after `request_finished` has returned True for
    it. If the worker reports the request sooner, `update_connector_output` must hide that report
    from the scheduler."""

    name, consequence = "send-only-if-held", "crash"
    requires = Requirement("a report on a finished request")

    def on_reported(self, event: trace.Reported) -> None:
        for request in sorted(event.sent):
            self.exercised = True
            finished = self.ledger.finished.get(request)
            if finished is None or not finished.held:
                state = "was not held" if finished else "has not finished"
                self.fail(f"{request} was reported sent, but it {state}", event.site)


class FailureInTime(Checker):
    """The failure of a load is reported no later than the step in which its request appears in
    `finished_recving`."""

    name, consequence = "failure-in-time", "corruption"
    requires = Requirement("a failed load")

    def setup(self) -> None:
        self._unreported: list[Grant] = []

    def on_copy_failed(self, event: trace.CopyFailed) -> None:
        self.exercised = True
        ledger = self.ledger
        blocks = {block for span in event.writes for _, block in ledger.model.pages_in(span)}
        self._unreported.extend(g for g in ledger.open_grants.values() if g.blocks & blocks)

    def on_reported(self, event: trace.Reported) -> None:
        for grant in list(self._unreported):
            if grant.request in event.failed or grant.blocks.intersection(event.invalid_blocks):
                self._unreported.remove(grant)
            # Nobody reads what was loaded for a request that has ended.
            elif grant.request in event.received and grant.request not in self.ledger.finished:
                message = f"{grant.request}'s load failed, but was reported only as received"
                self.fail(message, event.site)


class LoadsSucceed(Checker):
    """A load is not reported as failed unless the case has injected a fault. If other requests ran
    at the same time, the finding is only a warning, because their stores may have evicted the
    hit. It is also a warning if only a store was made to fail, because the lookup then offered KV
    that the connector knew it had not stored."""

    name, consequence = "loads-succeed", "crash"
    requires = Requirement("a load")
    _LEAVE_NO_DAMAGE = frozenset({"abort", "forced reset", "pause", "sleep", "soak", "streams"})
    _FAIL_ONE_CALL = frozenset({"fail_store", "io_error"})
    _may_be_damaged = _has_a_failed_store = False
    _alone: str | None = None

    def setup(self) -> None:
        self._hindered: set[str] = set()
        self._blocks: dict[str, set[int]] = {}
        """Of each request's latest load."""

    def on_submitted(self, event: trace.Submitted) -> None:
        if not trace.is_on_prefill(event.request):
            self._alone = event.request if event.to_an_idle_engine else None

    def on_disturbed(self, event: trace.Disturbed) -> None:
        self._may_be_damaged |= bool({*event.faults} - self._LEAVE_NO_DAMAGE - self._FAIL_ONE_CALL)
        self._has_a_failed_store |= "fail_store" in event.faults
        self._hindered.update(self.ledger.unfinished)

    def on_io_failed(self, event: trace.IoFailed) -> None:
        self._may_be_damaged |= not event.is_in_a_store
        self._has_a_failed_store |= event.is_in_a_store
        self._hindered.update(self.ledger.unfinished)

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._hindered.update(self.ledger.unfinished if event.holding else ())

    def on_granted(self, event: trace.Granted) -> None:
        self.exercised |= event.external_tokens > 0 and not self._may_be_damaged
        self._blocks[event.request] = {block for table in event.block_tables for block in table}

    def on_reported(self, event: trace.Reported) -> None:
        failed = set(event.failed)
        for block in event.invalid_blocks:
            failed.update(name for name in self._blocks if block in self._blocks[name])
        is_a_pair = "prefill-decode" in self.ledger.subject.capabilities
        # Under the policy `fail`, the scheduler has ended the request earlier in this step.
        records, step_began = self.ledger.requests, self.ledger.steps_ago(1)
        live = (name for name in failed & records.keys() if records[name].finished_at > step_began)
        for request in sorted(live):
            if self._may_be_damaged or request in self._hindered:
                self.exempt("a load failed after a fault, a hold or a wait")
            elif is_a_pair and request != self._alone:
                self.exempt("a lease may have run out while the request waited for others")
            elif self._has_a_failed_store:
                message = f"{request} was offered KV after a store had failed, and its load failed"
                self.fail(message, event.site, _IT_FAILS, latent=True, detail="failed store")
            else:
                self.fail(
                    f"{request}'s load was reported as failed, although no fault was injected",
                    event.site,
                    _IT_FAILS,
                    latent=request != self._alone,
                )


class PromptRelease(Checker):
    """A request appears in `finished_recving` within ten steps after its load has completed. In a
    P/D pair, a request is also released within ten steps after its lease has run out."""

    name, consequence = "prompt-release", "delay"
    requires = Requirement("an asynchronous load")
    _PATIENCE = 10
    _may_lack_a_message = False

    def setup(self) -> None:
        self._steps_waited: Counter[int] = Counter()
        self._lease_left: dict[str, float] = {}
        self._steps_overdue: Counter[str] = Counter()

    def on_disturbed(self, event: trace.Disturbed) -> None:
        self._may_lack_a_message |= not {"fail_message", "disconnect"}.isdisjoint(event.faults)

    def on_abandoned(self, event: trace.Abandoned) -> None:
        self._lease_left[event.request] = event.lease_seconds

    def _count_down_leases(self, event: trace.StepEnded) -> None:
        for request in self._lease_left.keys() - self.ledger.released:
            self.exercised = True
            self._steps_overdue[request] += event.polled and self._lease_left[request] < 0
            self._lease_left[request] -= event.seconds

    def on_step_ended(self, event: trace.StepEnded) -> None:
        self._count_down_leases(event)
        if event.holding or self._may_lack_a_message or not event.polled:
            return
        for grant in self.ledger.open_grants.values():
            if grant.is_async and grant.blocks.issubset(grant.landed.values()):
                self.exercised = True
                self._steps_waited[grant.opened_at] += 1

    def on_reported(self, event: trace.Reported) -> None:
        # Judged when the report comes, since one that never does is another rule's matter.
        for request in sorted(event.sent):
            if (steps := self._steps_overdue[request]) > self._PATIENCE:
                message = f"{request} was released {steps} steps after its lease had run out"
                self.fail(message, event.site, consequence="leak")
        for request in sorted(event.received):
            grant = self.ledger.open_grants.get(request)
            if grant and (steps := self._steps_waited[grant.opened_at]) > self._PATIENCE:
                self.fail(
                    f"{request}'s load was reported {steps} steps after it landed", event.site
                )
