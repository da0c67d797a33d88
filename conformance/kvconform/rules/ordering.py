"""Rules on the order of copies and kernels. A race breaks at most one of them."""

from typing import ClassVar

from kvconform import trace
from kvconform.rules.checker import Checker, Requirement
from kvconform.rules.ledger import Grant, Ledger
from kvconform.trace import Access, BufferRace, CacheRace


def _is_load(access: Access) -> bool:
    return access.writes and access.operation.site is not None


def _is_store(access: Access) -> bool:
    return not access.writes and access.operation.site is not None


def _store_was_queued_before(
    store: trace.Operation, write: trace.Operation, ledger: Ledger
) -> bool:
    """Whether the store was submitted before the write, and a slow copy thread launched it
    later."""
    submitted_at = store.follows_record_at
    if store.thread == trace.ENGINE_THREAD or submitted_at is None:
        return False
    return ledger.step_of(submitted_at) < ledger.step_of(write.launched_at)


def _exemption(race: CacheRace, rule: type[Checker], ledger: Ledger) -> str | None:
    appends = any(a.operation.label.startswith(trace.KV_APPEND) for a in (race.first, race.second))
    is_of_a_store = rule is SourceKeptUntilRead or (
        rule is StoreAfterWrite and not ledger.tier.stores_whole_pages
    )
    if appends and is_of_a_store:
        # If the store offers the later slots as well, a load shows it.
        return "a partly filled block was stored while its request went on filling it"
    if rule is SourceKeptUntilRead and _is_leased(ledger):
        return "a lease may run out under a read whose result nobody wants any more"
    return None


def _is_leased(ledger: Ledger) -> bool:
    return "prefill-decode" in ledger.subject.capabilities


def _missing_wait(first: trace.Operation, second: trace.Operation) -> str:
    waiter = second.stream or f"the {second.thread} thread"
    awaited = first.stream or f"the {first.thread} thread"
    return f"missing: a wait of {waiter} for {awaited}, between the two launches"


def _rule_for(race: CacheRace, ledger: Ledger) -> type[Checker]:
    first, second = race.first, race.second
    if _is_store(second):
        queued_first = _store_was_queued_before(second.operation, first.operation, ledger)
        return SourceKeptUntilRead if queued_first else StoreAfterWrite
    if _is_store(first):
        return LoadAfterPriorAccess if _is_load(second) else SourceKeptUntilRead
    load, other = (first, second) if _is_load(first) else (second, first)
    grant = ledger.grant_at(race.block, load.operation.launched_at)
    if grant is None:
        return LoadWhatWasGranted
    if other.operation.launched_at < grant.opened_at:
        return LoadAfterPriorAccess
    return RecvAfterData if grant.is_async else SyncLoadBeforeUse


class _Ordering(Checker):
    def _fail_on_race(self, race: CacheRace | BufferRace, place: str) -> None:
        writer, other = sorted((race.second, race.first), key=lambda access: not access.writes)
        first, second = race.first.operation, race.second.operation
        cure = getattr(race, "reuse", "") or _missing_wait(first, second)
        verb = "writes" if other.writes else "reads"
        self.fail(
            f"{writer.operation.label} writes {place} that {other.operation.label} {verb}, "
            "and nothing orders the two",
            writer.operation.site or other.operation.site,
            f"launched first: {first}\nlaunched second: {second}\n{cure}",
            detail=f"{writer.operation.kind} against {other.operation.kind}",
        )

    def on_cache_race(self, race: CacheRace) -> None:
        if _rule_for(race, self.ledger) is not type(self):
            return
        if reason := _exemption(race, type(self), self.ledger):
            self.exempt(reason)
        else:
            self._fail_on_race(race, f"a part of block {race.block}")


class _OnLoads(_Ordering):
    def on_loaded(self, event: trace.Loaded) -> None:
        self.judge(event, self.ledger.grant_at(event.block, event.operation.launched_at))

    def judge(self, event: trace.Loaded, grant: Grant | None) -> None:
        self.exercised = True


def _is_late(event: trace.Loaded, grant: Grant) -> bool:
    """The granted load itself, launched only after the engine was told to rely on it."""
    return not grant.open_at(event.operation.launched_at) and event.address not in grant.landed


class LoadWhatWasGranted(_OnLoads):
    """A load writes only to the blocks that hold the external tokens given to
    `update_state_after_alloc`."""

    name, consequence = "load-what-was-granted", "corruption"
    requires = Requirement("a load that the device sees")

    def judge(self, event: trace.Loaded, grant: Grant | None) -> None:
        self.exercised = True
        if grant and (grant.open_at(event.operation.launched_at) or _is_late(event, grant)):
            return
        if event.changed:
            message = f"a load overwrote block {event.block}, which was not granted to it"
            self.fail(message, event.operation.site, f"written by {event.operation}")


class _LoadBeforeUse(_OnLoads):
    judges_async_loads: ClassVar[bool]
    too_early: ClassVar[str]

    def judge(self, event: trace.Loaded, grant: Grant | None) -> None:
        if grant and bool(grant.is_async) == self.judges_async_loads:
            self.exercised = True
            if _is_late(event, grant):
                message = f"{grant.request} {self.too_early} before its load was launched"
                self.fail(message, event.operation.site, f"written by {event.operation}")


class SyncLoadBeforeUse(_LoadBeforeUse):
    """A synchronous load of a layer's KV is ordered before that layer's attention kernel."""

    name, consequence = "sync-load-before-use", "corruption"
    requires = Requirement("a synchronous load")
    judges_async_loads, too_early = False, "began its forward pass"


class RecvAfterData(_LoadBeforeUse):
    """A request appears in `finished_recving` only when the writes of its load are ordered before
    every later access to its blocks."""

    name, consequence = "recv-after-data", "corruption"
    requires = Requirement("an asynchronous load")
    judges_async_loads, too_early = True, "was reported received"


class LoadAfterPriorAccess(_OnLoads):
    """A load waits for the earlier kernels and stores that use its destination blocks."""

    name, consequence = "load-after-prior-access", "corruption"
    requires = Requirement("a load that the device sees")
    needs_race_detector = True


class _OnStores(_Ordering):
    needs_race_detector = True

    def on_stored(self, event: trace.Stored) -> None:
        self.exercised = True


class StoreAfterWrite(_OnStores):
    """A store waits for the kernels that write the blocks that it copies."""

    name, consequence = "store-after-write", "corruption"
    requires = Requirement("a store that the simulator sees")


class SourceKeptUntilRead(_OnStores):
    """A GPU block is not overwritten until every store of that block has finished reading it."""

    name, consequence = "source-kept-until-read", "corruption"
    requires = Requirement("a store that the simulator sees")

    def on_stored(self, event: trace.Stored) -> None:
        self.exercised = not _is_leased(self.ledger)


class PublishAfterStore(_OnStores):
    """A load does not read host memory until the store into that memory has completed, and no store
    overwrites host memory that a load is still reading."""

    name, consequence = "publish-after-store", "corruption"
    requires = Requirement("a store that the simulator sees")

    def on_buffer_race(self, race: BufferRace) -> None:
        if not race.on_device:
            self._fail_on_race(race, "a host buffer")


class SlotOwnership(_Ordering):
    """With weight offloading, each module computes from its own weights, and a GPU buffer is
    refilled only after the last kernel that reads it."""

    name, consequence = "slot-ownership", "corruption"
    requires = Requirement("a prefetch ring")

    def on_weights_used(self, event: trace.WeightsUsed) -> None:
        self.exercised = True

    def on_wrong_weights(self, event: trace.WrongWeights) -> None:
        self.fail_on_contents(event.description, event.last_writer)

    def on_buffer_race(self, race: BufferRace) -> None:
        if race.on_device:
            self.withdraw_wrong_contents()
            self._fail_on_race(race, "a device buffer")
