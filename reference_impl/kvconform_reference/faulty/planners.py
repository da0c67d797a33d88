import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kvconform_reference.host_tier import Entry
from kvconform_reference.messages import Plan, Report, Step, Transfer
from kvconform_reference.planner import OffloadPlanner
from kvconform_reference.request import BlockTables, Request


class FrontierAsHorizon(OffloadPlanner):
    """Takes each step's frontier for the end of the prompt."""

    def advance(self, request: Request, tables: BlockTables, num_computed: int) -> None:
        frontier = self.storable(request, num_computed)
        wanted = self.worth_storing(self.watermarks[request.id], frontier, horizon=frontier)
        self.store(request, tables, wanted)
        self.watermarks[request.id] = frontier


class TailStoredTwice(OffloadPlanner):
    """Stores the last window again when a request ends, although it is resident."""

    def store_tail(self, request: Request) -> None:
        end = self.storable(request, request.num_computed)
        without_tail = set(self.worth_storing(0, end, horizon=0))
        for block in sorted(set(self.worth_storing(0, end, horizon=end)) - without_tail):
            if entry := self.tier.entries.get(request.block_key(self.config, *block)):
                self.tier.forget(entry)
        super().store_tail(request)


class TailDropped(OffloadPlanner):
    """Stores nothing more for a request that is aborted."""

    def store_tail(self, request: Request) -> None:
        pass


class DoubleRelease(OffloadPlanner):
    """Holds a request that ends mid-load, so it is reported both received and sent."""

    def finish(self, request: Request, is_loading: bool) -> bool:
        if is_loading:
            self.plan.held.append(request.id)
        return super().finish(request, is_loading) or is_loading


class SaveWithoutBlockTable(OffloadPlanner):
    """Plans a save as soon as a load has failed, whether or not the request is scheduled."""

    def build_plan(self, step: Step) -> Plan:
        for request_id in sorted(self.failed):
            request = self.requests[request_id]
            self.advance(request, step.block_tables[request_id], request.num_computed)
        return super().build_plan(step)


class AsyncMiss(OffloadPlanner):
    """Calls a miss asynchronous."""

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        return super().lookup(request, num_local)[0], True


class NeverHits(OffloadPlanner):
    """Stores, but never finds anything."""

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        return 0, False


class PinningLookup(OffloadPlanner):
    """Pins a hit at each lookup, and unpins only that of the lookup which is granted."""

    latest_hit: tuple[Entry, ...] = ()

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        hit, is_async = super().lookup(request, num_local)
        needed = self.config.blocks_to_resume(num_local, num_local + hit)
        self.latest_hit = tuple(self.tier.pin(request.block_key(self.config, *b)) for b in needed)
        return hit, is_async

    def grant(self, request: Request, num_local: int, num_external: int) -> None:
        super().grant(request, num_local, num_external)
        for entry in self.latest_hit:
            self.tier.unpin(entry)


class LoadsOneTooMany(OffloadPlanner):
    """Also loads into the block after the last one granted."""

    def grant(self, request: Request, num_local: int, num_external: int) -> None:
        super().grant(request, num_local, num_external)
        if num_external:
            load = self.plan.loads[-1]
            load.blocks.append((max(load.blocks) + 1) % self.config.device_blocks)
            load.slots.append(load.slots[-1])


class SurvivesReset(OffloadPlanner):
    """Keeps KV from before a weight update."""

    def reset(self) -> None:
        pass


class StoresLastToken(OffloadPlanner):
    """Counts a request's last token, which is sampled but never computed."""

    def store_tail(self, request: Request) -> None:
        if request.num_computed >= request.num_prompt:
            request.num_computed = len(request.tokens)
        sizes = zip(self.config.groups, request.block_tables, strict=False)
        if all(len(table) * group.block_size >= request.num_computed for group, table in sizes):
            super().store_tail(request)


class NoFlush(OffloadPlanner):
    """Lets a block be reused under a store."""

    def build_plan(self, step: Step) -> Plan:
        plan = super().build_plan(step)
        plan.flush = False
        return plan


class PublishesEarly(OffloadPlanner):
    """Offers an entry as soon as its store is planned."""

    def start(
        self, request: Request, is_store: bool, blocks: list[int], entries: list[Entry]
    ) -> Transfer:
        for entry in entries:
            entry.ready = True
        return super().start(request, is_store, blocks, entries)


class EditsSentPlan(OffloadPlanner):
    """Ticks finished stores off the plan that it has already sent."""

    @cached_property
    def sent_plans(self) -> list[Plan]:
        return []

    def build_plan(self, step: Step) -> Plan:
        self.sent_plans.append(super().build_plan(step))
        return self.sent_plans[-1]

    def update(self, report: Report) -> None:
        super().update(report)
        for plan in self.sent_plans:
            plan.stores = [store for store in plan.stores if store.job not in report.jobs]


class SharedAcrossTenants(OffloadPlanner):
    """Looks for a salted or adapted prompt among the plain ones."""

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        return super().lookup(replace(request, tenant=(None, None)), num_local)

    def grant(self, request: Request, num_local: int, num_external: int) -> None:
        super().grant(replace(request, tenant=(None, None)), num_local, num_external)
        self.requests[request.id] = request


class IgnoresOptOut(OffloadPlanner):
    """Offers hits to a request that asked for none."""

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        return super().lookup(replace(request, skips_cache=False), num_local)


class SkipsSplitBlocks(OffloadPlanner):
    """Never stores a block that two steps computed, so its stores depend on the token budget."""

    def advance(self, request: Request, tables: BlockTables, num_computed: int) -> None:
        super().advance(request, tables, num_computed)
        self.watermarks[request.id] += -self.watermarks[request.id] % self.config.alignment

    def store_tail(self, request: Request) -> None:
        if len(self.config.groups) > 1:
            super().store_tail(request)


class StoresAllOrNothing(OffloadPlanner):
    """Stores none of a step's blocks if they are more than the tier holds."""

    def store(
        self, request: Request, tables: BlockTables, wanted: Iterable[tuple[int, int]]
    ) -> None:
        if len(wanted := list(wanted)) <= self.config.host_blocks:
            super().store(request, tables, wanted)


class NeverSleeps(OffloadPlanner):
    """Takes resident entries for work in flight."""

    def has_pending_work(self) -> bool:
        return bool(self.tier.entries)


class EvictsHeadFirst(OffloadPlanner):
    """Gives up a prompt's first block first, which makes all its others useless."""

    def mark_used(self, request: Request) -> None:
        pass


class IgnoresLocalHits(OffloadPlanner):
    """Marks a prompt as used only when its request ends, by when it may have been evicted."""

    def mark_used(self, request: Request) -> None:
        if request.id not in self.requests:
            super().mark_used(request)


class StoresOnlyLastWindow(OffloadPlanner):
    """Keeps the window at a prompt's end alone, so that no shorter prefix can be hit."""

    def worth_storing(self, start: int, end: int, horizon: int) -> Iterator[tuple[int, int]]:
        for number, index in super().worth_storing(start, end, horizon):
            if index >= self.config.groups[number].first_live_block(horizon):
                yield number, index


class KeepsFailedEntries(OffloadPlanner):
    """Goes on offering the entries of a failed load to other requests."""

    def update(self, report: Report) -> None:
        jobs = {job: ok or not self.in_flight[job][0].is_store for job, ok in report.jobs.items()}
        super().update(replace(report, jobs=jobs))


class RemembersAbortedRequests(OffloadPlanner):
    """Keeps an entry for each request that is aborted while it loads."""

    def finish(self, request: Request, is_loading: bool) -> bool:
        holds = super().finish(request, is_loading)
        if is_loading:
            self.watermarks[request.id] = 0
        return holds


class SleepsInLookup(OffloadPlanner):
    """Waits on the scheduler's thread, as a lookup in a remote index would."""

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        time.sleep(0.001)
        return super().lookup(request, num_local)
