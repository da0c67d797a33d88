"""The scheduler's side of offloading: what to load, what to store, and what must wait."""

import itertools
from collections.abc import Iterable, Iterator

from kvconform_reference.config import NULL_BLOCK, Config
from kvconform_reference.host_tier import Entry, HostTier
from kvconform_reference.messages import Plan, Report, Step, Transfer
from kvconform_reference.request import BlockTables, Request


class OffloadPlanner:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.tier = HostTier(config.host_blocks)
        self.plan = Plan()
        self.requests: dict[str, Request] = {}
        self.watermarks: dict[str, int] = {}
        """For each request, the token up to which its chunks have been considered for storing."""
        self.failed: set[str] = set()
        self.in_flight: dict[int, tuple[Transfer, list[Entry]]] = {}
        self.job_ids = itertools.count()

    def lookup(self, request: Request, num_local: int) -> tuple[int, bool]:
        """How many tokens after the local hit can be loaded, and whether asynchronously.

        Pins nothing, because the scheduler may ask many times and never allocate.
        """
        # Offering a hit again that has failed could fail for ever.
        if request.skips_cache or request.id in self.failed:
            return 0, False
        alignment = self.config.alignment
        longest = (len(request.tokens) - 1) // alignment * alignment  # leave a token to compute
        for end in range(longest, num_local, -alignment):
            needed = self.config.blocks_to_resume(num_local, end)
            if all(self.tier.is_ready(request.block_key(self.config, *b)) for b in needed):
                return end - num_local, not self.config.sync_load
        return 0, False

    def grant(self, request: Request, num_local: int, num_external: int) -> None:
        """The request has been admitted, with blocks for `num_external` tokens to be loaded."""
        self.requests[request.id] = request
        self.mark_used(request)  # also what the device serves, or the tier would lose hot prompts
        # What is loaded needs no storing. A request that comes back after a failed load or a
        # preemption is granted again, so its watermark never stays above what it really has.
        self.watermarks[request.id] = num_local + num_external if num_external else 0
        if num_external:
            needed = list(self.config.blocks_to_resume(num_local, num_local + num_external))
            entries = [self.tier.pin(request.block_key(self.config, *b)) for b in needed]
            blocks = [request.block_tables[group][index] for group, index in needed]
            self.plan.loads.append(self.start(request, False, blocks, entries))

    def build_plan(self, step: Step) -> Plan:
        # Preemption and window eviction free blocks without notice, perhaps under a store.
        stores = (transfer for transfer, _ in self.in_flight.values() if transfer.is_store)
        self.plan.flush = any(step.new_blocks.intersection(store.blocks) for store in stores)
        for request_id, tokens in step.work.items():
            self.advance(self.requests[request_id], step.block_tables[request_id], tokens.stop)
        plan, self.plan = self.plan, Plan()
        return plan

    def advance(self, request: Request, tables: BlockTables, num_computed: int) -> None:
        frontier = self.storable(request, num_computed)
        wanted = self.worth_storing(self.watermarks[request.id], frontier, request.num_prompt)
        self.store(request, tables, wanted)
        if frontier == num_computed:  # a state is a block's last only if the step ends there
            self.store(request, tables, self.config.states_at(frontier))
        self.watermarks[request.id] = frontier

    def storable(self, request: Request, num_computed: int) -> int:
        known = len(request.tokens) if self.config.offload_decode else request.num_prompt
        return min(num_computed, known)

    def worth_storing(self, start: int, end: int, horizon: int) -> Iterator[tuple[int, int]]:
        """The blocks of the chunks that complete after token `start`, up to `end`.

        Of a sliding window only the blocks before an aligned boundary can be hit. Those before
        the `horizon` are kept too, so it must be a real end: a step's frontier is not one.
        """
        alignment = self.config.alignment
        for number, group in enumerate(self.config.groups):
            if group.is_state:
                continue
            size = group.block_size
            chunk = size * self.config.blocks_per_chunk
            tail = range(group.first_live_block(horizon), horizon // chunk * chunk // size)
            for index in range(start // chunk * chunk // size, end // chunk * chunk // size):
                boundary = (index * size // alignment + 1) * alignment
                if index >= group.first_live_block(boundary) or index in tail:
                    yield number, index

    def store(
        self, request: Request, tables: BlockTables, wanted: Iterable[tuple[int, int]]
    ) -> None:
        blocks, entries = [], []
        for group, index in wanted:
            key = request.block_key(self.config, group, index)
            is_new = tables[group][index] != NULL_BLOCK and key not in self.tier.entries
            if is_new and (entry := self.tier.reserve(key)):
                blocks.append(tables[group][index])
                entries.append(entry)
        if blocks:
            self.plan.stores.append(self.start(request, True, blocks, entries))

    def start(
        self, request: Request, is_store: bool, blocks: list[int], entries: list[Entry]
    ) -> Transfer:
        slots = [entry.slot for entry in entries]
        transfer = Transfer(next(self.job_ids), request.id, is_store, blocks, slots)
        self.in_flight[transfer.job] = transfer, entries
        return transfer

    def finish(self, request: Request, is_loading: bool) -> bool:
        """Whether the request's blocks are to be held until it is reported sent."""
        self.requests.pop(request.id, None)
        self.watermarks.pop(request.id, None)
        self.failed.discard(request.id)
        if is_loading:  # the load's report frees it, and a second report would find it gone
            return False
        self.store_tail(request)
        self.mark_used(request)
        if not any(t.is_store and t.request == request.id for t, _ in self.in_flight.values()):
            return False
        self.plan.held.append(request.id)
        return True

    def store_tail(self, request: Request) -> None:
        """The frontier has turned out to be final, so the window before it is worth keeping."""
        end = self.storable(request, request.num_computed)
        self.store(request, request.block_tables, self.worth_storing(0, end, horizon=end))

    def mark_used(self, request: Request) -> None:
        """Its first block last, since no later one can be hit without it."""
        for group, index in reversed([*self.config.blocks_to_resume(0, len(request.tokens))]):
            self.tier.touch(request.block_key(self.config, group, index))

    def update(self, report: Report) -> None:
        self.failed.update(request for request in report.failed if request in self.requests)
        for job, succeeded in report.jobs.items():
            transfer, entries = self.in_flight.pop(job)
            for entry in entries:
                if transfer.is_store and succeeded:
                    entry.ready = True
                elif not succeeded:  # an entry that cannot be read would fail every later load
                    self.tier.forget(entry)
                self.tier.unpin(entry)

    def reset(self) -> None:
        for entry in list(self.tier.entries.values()):
            self.tier.forget(entry)

    def has_pending_work(self) -> bool:
        return bool(self.in_flight)
