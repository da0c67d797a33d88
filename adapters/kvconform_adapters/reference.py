"""The subjects `reference` and `reference:<faulty variant>`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch

from kvconform import trace
from kvconform.core import source
from kvconform.core.errors import UsageError
from kvconform.core.setups import LAYERS_PER_GROUP, EngineSetup, QueueSetup, RingSetup
from kvconform.core.validation import suggestion
from kvconform.harness import census
from kvconform.model import Work, page_bytes
from kvconform.model.cache_layer import CacheLayer
from kvconform.protocols import Bench, Output, Prompt, Ring, Subject
from kvconform.rules import RULES
from kvconform_adapters.tap import in_scheduler_hook, tap
from kvconform_reference.config import Config, Group
from kvconform_reference.engine import Engine
from kvconform_reference.event_queue import EventQueue
from kvconform_reference.faulty import VARIANTS
from kvconform_reference.messages import Plan, Report, Step
from kvconform_reference.planner import OffloadPlanner
from kvconform_reference.prefetch_ring import PrefetchRing
from kvconform_reference.request import Request
from kvconform_reference.scheduler import Scheduler
from kvconform_reference.worker import OffloadWorker


@dataclass(frozen=True)
class Parts:
    scheduler: type[Scheduler] = Scheduler
    planner: type[OffloadPlanner] = OffloadPlanner
    worker: type[OffloadWorker] = OffloadWorker
    queue: type[EventQueue] = EventQueue
    ring: type[PrefetchRing] = PrefetchRing


def _allocate_caches(blocks: int, page: int, layers: int, bench: Bench) -> list[torch.Tensor]:
    device = bench.device.torch_device
    return [torch.zeros((blocks, page), dtype=torch.int8, device=device) for _ in range(layers)]


class ReferenceEngine:
    def __init__(self, parts: Parts, setup: EngineSetup, bench: Bench) -> None:
        config = Config(
            groups=tuple(Group(group.block_size, group.window) for group in setup.groups),
            device_blocks=setup.device_blocks,
            host_blocks=setup.host_blocks,
            token_budget=setup.token_budget,
            longest_chunk=setup.longest_chunk,
            max_running=setup.max_running,
            blocks_per_chunk=setup.blocks_per_chunk,
            async_scheduling=setup.async_scheduling,
            priority=setup.priority,
            recompute_failed_loads=setup.on_load_failure == "recompute",
            offload_decode=setup.offload_decode,
            sync_load=setup.sync_load,
        )
        # As in vLLM, the groups share their tensors, and a block belongs to one group at a time.
        caches = _allocate_caches(setup.device_blocks, setup.page_bytes, setup.layers, bench)
        bench.model.bind(
            [
                CacheLayer(
                    f"group {number}, layer {i}",
                    cache,
                    number * len(caches) + i,
                    number,
                    g.block_size,
                    g.window,
                )
                for number, g in enumerate(config.groups)
                for i, cache in enumerate(caches)
            ]
        )
        self._model, self._emit, self._is_async = bench.model, bench.trace.emit, not setup.sync_load
        self._queue = parts.queue(caches, setup.host_blocks)
        worker = parts.worker(self._queue, setup.sync_load)
        self._report_site = source.definition(worker.report)
        self._scheduler = parts.scheduler(config, parts.planner(config))
        self._engine = Engine(self._scheduler, worker, self._forward)
        for hook in ("lookup", "grant", "build_plan", "finish", "update"):
            tap(self._scheduler.planner, hook, getattr(self, f"_on_{hook}"))
            tap(self._scheduler.planner, hook, partial(in_scheduler_hook, bench.trace, hook))
        tap(self._scheduler, "preempt", self._on_preempt)

    def _forward(self, step: Step) -> dict[str, int]:
        tables = step.block_tables
        self._model.forward([Work(r, t.start, t.stop, tables[r]) for r, t in step.work.items()])
        return {r: self._model.texts[r].tokens[step.work[r].stop] for r in step.sampling}

    def _on_lookup(self, lookup: Callable[..., Any], request: Request, local: int) -> Any:
        hit, is_async = lookup(request, local)
        site = source.definition(lookup)
        self._emit(trace.LookedUp(request.id, request.num_tokens, local, hit, is_async, site))
        return hit, is_async

    def _on_grant(self, grant: Callable[..., None], request: Request, *counts: int) -> None:
        local, external = counts
        self._emit(trace.Granted(request.id, request.block_tables, local, external, self._is_async))
        grant(request, *counts)

    def _on_build_plan(self, build_plan: Callable[[Step], Plan], step: Step) -> Plan:
        before = repr(step)
        plan = build_plan(step)
        self._emit(trace.MetadataBuilt(plan, repr(step) != before, source.definition(build_plan)))
        return plan

    def _on_finish(self, finish: Callable[..., bool], request: Request, is_loading: bool) -> bool:
        counts = len(request.tokens), request.num_computed
        held = finish(request, is_loading)
        self._emit(trace.Finished(request.id, *counts, held))
        return held

    def _on_update(self, update: Callable[[Report], None], report: Report) -> None:
        self._emit(trace.Reported(self._report_site, report.received, report.sent, report.failed))
        update(report)

    def _on_preempt(self, preempt: Callable[[Request], None], request: Request) -> None:
        self._emit(trace.Preempted(request.id))
        preempt(request)

    def submit(self, prompt: Prompt) -> None:
        request = Request(prompt.request, prompt.tokens, prompt.max_tokens, prompt.priority)
        request.tenant, request.skips_cache = (prompt.salt, prompt.adapter), prompt.skips_cache
        self._scheduler.add(request)

    def step(self, aborting: str | None = None) -> list[Output]:
        return [Output(*output) for output in self._engine.step(aborting)]

    def abort(self, request: str, error: bool) -> None:
        self._scheduler.abort(request)

    def reset(self, external: bool, running: bool) -> bool:
        return self._scheduler.reset(external, running)

    def census(self) -> trace.Census:
        roots = self._scheduler.planner, self._engine.worker
        return census.take(roots, lambda module: module.startswith("kvconform_reference."))

    def has_work(self) -> bool:
        return self._engine.has_work()

    def requests(self) -> Collection[str]:
        return self._scheduler.requests

    def used_blocks(self) -> Collection[int]:
        return self._scheduler.pool.references

    def shutdown(self) -> None:
        self._queue.shutdown()


class ReferenceQueue:
    def __init__(self, parts: Parts, setup: QueueSetup, bench: Bench) -> None:
        page = page_bytes(setup.block_size)
        self.kv_caches = _allocate_caches(setup.device_blocks, page, LAYERS_PER_GROUP, bench)
        self._queue = queue = parts.queue(self.kv_caches, setup.host_blocks)
        self.poll, self.flush, self.shutdown = queue.poll, queue.flush, queue.shutdown

    def store(self, job: int, blocks: list[int], slots: list[int]) -> None:
        self._queue.submit(job, True, blocks, slots)

    def load(self, job: int, slots: list[int], blocks: list[int]) -> None:
        self._queue.submit(job, False, blocks, slots)


def parts_of(variant: str) -> Parts:
    if not variant:
        return Parts()
    if variant not in VARIANTS:
        raise UsageError(f"unknown faulty variant {variant!r}; {suggestion(variant, VARIANTS)}")
    part = VARIANTS[variant].part
    replaced: Any = {
        f.name: part for f in fields(Parts) if issubclass(part, getattr(Parts, f.name))
    }
    return Parts(**replaced)


def subject(variant: str, config: object = None) -> Subject:
    parts = parts_of(variant)

    def ring(setup: RingSetup, modules: list[torch.nn.Module], bench: Bench) -> Sequence[Any]:
        for module in modules:
            module.quant_method.process_weights_after_loading(module)  # type: ignore[union-attr, operator]
        offloader = parts.ring(modules, setup.prefetch_step, setup.group_size, setup.num_in_group)
        ring = Ring(modules)
        ring.load_weights = offloader.load_weights
        ring.before_a_graph = ring.after_the_captured_pass = offloader.join
        return ring

    return Subject(
        name=f"reference:{variant}" if variant else "reference",
        engine=lambda setup, bench: ReferenceEngine(parts, setup, bench),
        queue=lambda setup, bench: ReferenceQueue(parts, setup, bench),
        ring=ring,
        capabilities=(
            *("hybrid", "window-only", "external-reset", "load-failure", "host-tier", "census"),
            *("processed-weights", "failed-forward", "weight-reload", "graphs"),
        ),
        options={
            "blocks_per_chunk": (1, 2, 3),
            "offload_decode": (False, True),
            "sync_load": (False, True),
        },
        claims=tuple(RULES),
    )
