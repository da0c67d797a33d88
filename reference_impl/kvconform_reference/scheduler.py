"""Continuous batching with chunked prefill, a prefix cache and preemption."""

from typing import NamedTuple

from kvconform_reference.block_pool import BlockPool
from kvconform_reference.config import NULL_BLOCK, Config
from kvconform_reference.messages import Report, Step
from kvconform_reference.planner import OffloadPlanner
from kvconform_reference.request import Request


class Output(NamedTuple):
    request: str
    new_tokens: list[int]
    finished: bool


class Scheduler:
    def __init__(self, config: Config, planner: OffloadPlanner) -> None:
        self.config = config
        self.planner = planner
        self.pool = BlockPool(config.device_blocks)
        self.requests: dict[str, Request] = {}
        """In order of arrival. A finished request stays until its blocks are free."""
        self.running: set[str] = set()
        self.loading: set[str] = set()

    def add(self, request: Request) -> None:
        self.requests[request.id] = request

    def has_work(self) -> bool:
        return bool(self.requests) or self.planner.has_pending_work()

    def schedule(self) -> Step:
        step = Step()
        queue = [r for r in self.requests.values() if not r.finished and r.id not in self.loading]
        if self.config.priority:
            queue.sort(key=lambda request: request.priority)
        waiting = [request for request in queue if request.id not in self.running]
        if self.continue_running([r for r in queue if r.id in self.running], step):
            for request in waiting:
                if not self.admit(request, step):
                    break
        step.plan = self.planner.build_plan(step)
        for request_id, tokens in step.work.items():
            self.requests[request_id].num_computed = tokens.stop
            self.cache_blocks(self.requests[request_id])
        return step

    def continue_running(self, running: list[Request], step: Step) -> bool:
        """Returns False if blocks ran short, in which case nothing new is admitted."""
        had_room = True
        while running:
            request = running.pop(0)
            if request.num_tokens == request.num_prompt + request.max_tokens:
                continue  # its last token is in flight
            while not self.run(request, step):
                had_room = False
                if not running:
                    # Only loading requests can hold the rest. They become victims once loaded.
                    return False
                self.preempt(running.pop())
        return had_room

    def admit(self, request: Request, step: Step) -> bool:
        is_full = len(self.running | self.loading) >= self.config.max_running
        if is_full or request.num_unsampled or not self.budget_left(step):
            return False
        num_local = self.take_cached_blocks(request)
        num_external, is_async = self.planner.lookup(request, num_local)
        request.num_computed = num_local + num_external
        if not (self.allocate(request, 0, step) if is_async else self.run(request, step)):
            self.free_blocks(request)
            return False
        self.planner.grant(request, num_local, num_external)
        (self.loading if is_async else self.running).add(request.id)
        return True

    def budget_left(self, step: Step) -> int:
        return self.config.token_budget - sum(map(len, step.work.values()))

    def run(self, request: Request, step: Step) -> bool:
        """Schedule as many tokens as the budget allows. Returns False if blocks run short."""
        start = request.num_computed
        count = min(request.num_tokens - start, self.budget_left(step), self.config.longest_chunk)
        if count == 0:
            return True
        if not self.allocate(request, count, step):
            return False
        step.work[request.id] = range(start, start + count)
        step.block_tables[request.id] = [list(table) for table in request.block_tables]
        if start + count == request.num_tokens:
            step.sampling.append(request.id)
            request.num_unsampled += 1
        return True

    def take_cached_blocks(self, request: Request) -> int:
        request.block_tables = [[] for _ in self.config.groups]
        unit = self.config.largest_block
        longest = 0 if request.skips_cache else (len(request.tokens) - 1) // unit * unit
        for end in range(longest, 0, -unit):
            keys = {
                b: request.block_key(self.config, *b) for b in self.config.blocks_to_resume(0, end)
            }
            if all(key in self.pool.cached for key in keys.values()):
                for (group, index), key in keys.items():
                    table = request.block_tables[group]
                    table += [NULL_BLOCK] * (index - len(table))
                    table.append(self.pool.share(self.pool.cached[key]))
                return end
        return 0

    def allocate(self, request: Request, num_new: int, step: Step) -> bool:
        missing = []
        for group, table in zip(self.config.groups, request.block_tables, strict=True):
            first_live = group.first_live_block(request.num_computed)
            for block in table[:first_live]:
                self.pool.release(block)
            table[:first_live] = [NULL_BLOCK] * first_live
            needed = -(-(request.num_computed + num_new) // group.block_size)
            missing += [table] * (needed - len(table))
        if len(missing) > len(self.pool.free):
            return False
        for table in missing:
            table.append(self.pool.allocate())
            step.new_blocks.add(table[-1])
        return True

    def cache_blocks(self, request: Request) -> None:
        num_known = min(request.num_computed, len(request.tokens))
        for number, table in enumerate(request.block_tables):
            for index in range(num_known // self.config.groups[number].block_size):
                if table[index] != NULL_BLOCK:
                    self.pool.cache(table[index], request.block_key(self.config, number, index))

    def free_blocks(self, request: Request) -> None:
        for table in request.block_tables:
            for block in reversed(table):  # the end of a prefix is the first to be evicted
                self.pool.release(block)
        request.block_tables, request.num_computed = [], 0

    def preempt(self, request: Request) -> None:
        self.running.remove(request.id)
        self.free_blocks(request)

    def finish(self, request: Request) -> None:
        request.finished = True
        self.running.discard(request.id)
        is_loading = request.id in self.loading
        if not self.planner.finish(request, is_loading) and not is_loading:
            self.remove(request)

    def remove(self, request: Request) -> None:
        self.free_blocks(request)
        del self.requests[request.id]

    def abort(self, request_id: str) -> None:
        request = self.requests.get(request_id)
        if request and not request.finished:
            self.finish(request)

    def update(self, sampled: dict[str, int], report: Report) -> list[Output]:
        outputs = []
        for request_id, token in sampled.items():
            request = self.requests.get(request_id)
            if request and not request.finished:
                request.tokens.append(token)
                request.num_unsampled -= 1
                if len(request.tokens) == request.num_prompt + request.max_tokens:
                    self.finish(request)
                outputs.append(Output(request_id, [token], request.finished))
        self.planner.update(report)
        for request_id in report.received:
            outputs += self.end_load(self.requests[request_id], request_id in report.failed)
        for request_id in report.sent:
            self.remove(self.requests[request_id])
        return outputs

    def end_load(self, request: Request, failed: bool) -> list[Output]:
        self.loading.remove(request.id)
        if request.finished:
            self.remove(request)
        elif not failed:
            self.running.add(request.id)
        else:
            self.free_blocks(request)
            if not self.config.recompute_failed_loads:
                self.finish(request)
                return [Output(request.id, [], True)]
        return []

    def reset(self, external: bool, running: bool) -> bool:
        for request_id in sorted(self.running) if running else ():
            self.preempt(self.requests[request_id])
        if external:
            self.planner.reset()
        return self.pool.reset()
