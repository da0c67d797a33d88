"""Drives a copy queue, keeping the promises that a scheduler would.

Both ends of a copy are held until it is reported, and nothing is loaded over pending compute.
To the rules a store is a held request and a load is an asynchronous grant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kvconform import trace
from kvconform.cases.actions import Flush, Load, Poll, Shutdown, Store
from kvconform.core import source
from kvconform.core.setups import QueueSetup
from kvconform.harness.drivers.driver import Driver, stall_seconds
from kvconform.model import Work
from kvconform.model.cache_layer import CacheLayer
from kvconform.model.fingerprints import Text, own_tokens
from kvconform.protocols import Bench, Subject
from kvconform.rules.tier.model import TierModel

_STALL_POLLS = 200


@dataclass
class Job:
    name: str
    blocks: list[int]
    slots: list[int]
    source: str | None = None
    """For a load, the store that it reads."""


class QueueDriver(Driver):
    def __init__(
        self, subject: Subject, bench: Bench, checkpoint: Callable[[], None], setup: QueueSetup
    ) -> None:
        super().__init__(subject, bench, checkpoint)
        assert subject.queue
        self.jobs: list[Job] = []
        self.pending: dict[str, Job] = {}
        self.resident: dict[str, Job] = {}
        # Used as stacks: what was freed last is reused first, which exposes an early report.
        self.free_blocks = list(range(setup.device_blocks - 1, trace.NULL_BLOCK, -1))
        self._free_slots = list(reversed(range(setup.host_blocks)))
        self._last_compute: dict[int, Any] = {}
        self._block_size = setup.block_size
        self._queue = subject.queue(setup, bench)
        caches = enumerate(self._queue.kv_caches)
        bench.model.bind([CacheLayer(f"layer {n}", t, n, 0, setup.block_size) for n, t in caches])

    def state(self) -> dict[str, Any]:
        loading = [name for name, job in self.pending.items() if job.source]
        return super().state() | {"live": list(self.pending), "loading": loading}

    def has_work(self) -> bool:
        return bool(self.pending)

    def _evictable(self) -> list[str]:
        loading = {job.source for job in self.pending.values()}
        return [name for name in self.resident if name not in loading]

    @property
    def room(self) -> int:
        """The most blocks that a store could have now."""
        evictable = sum(len(self.resident[name].slots) for name in self._evictable())
        return min(len(self.free_blocks), len(self._free_slots) + evictable)

    def _take_blocks(self, size: int) -> list[int]:
        return [self.free_blocks.pop() for _ in range(size)]

    def _work(self, text: str, blocks: list[int]) -> Work:
        return Work(text, 0, len(blocks) * self._block_size, [blocks])

    def _note_compute(self, blocks: list[int]) -> None:
        module = torch.get_device_module(self.bench.device.torch_device)
        self._last_compute.update(dict.fromkeys(blocks, module.current_stream().record_event()))

    def store(self, action: Store) -> None:
        blocks = self._take_blocks(action.blocks)
        while len(self._free_slots) < len(blocks):
            self._free_slots += self.resident.pop(self._evictable()[0]).slots
        job = Job(action.job, blocks, [self._free_slots.pop() for _ in blocks])
        work = self._work(job.name, blocks)
        model = self.bench.model
        model.add_text(Text(job.name, own_tokens(job.name, work.end), nonce=model.nonce))
        model.forward([work])
        self._note_compute(blocks)
        self.bench.trace.emit(trace.Finished(job.name, work.end, work.end, held=True))
        self._submit("store", job, job.blocks, job.slots)

    def load(self, action: Load) -> None:
        stored = self.resident[action.source]
        blocks = self._take_blocks(len(stored.slots))
        for block in blocks:
            if block in self._last_compute:
                self._last_compute.pop(block).synchronize()
        job = Job(action.job, blocks, stored.slots, action.source)
        tokens = len(blocks) * self._block_size
        self.bench.trace.emit(trace.Granted(job.name, [blocks], 0, tokens, is_async=True))
        self._submit("load", job, job.slots, job.blocks)

    def _submit(self, name: Literal["store", "load"], job: Job, *ends: list[int]) -> None:
        self.jobs.append(job)
        method, began_at, refused = getattr(self._queue, name), self.bench.trace.tick(), False
        try:
            method(len(self.jobs) - 1, *map(list, ends))
        except Exception:
            if not self.is_shut_down:
                raise
            refused = True
        if not self.is_shut_down:
            self.pending[job.name] = job
            self.stats[f"{name}s"] += 1
        site = source.definition(method)
        self._end_call(trace.QueueCall(name, began_at, site, job.name, job.blocks, refused))

    def _call(self, name: Literal["poll", "flush", "shutdown"]) -> tuple[Any, trace.QueueCall]:
        method, began_at = getattr(self._queue, name), self.bench.trace.tick()
        return method(), trace.QueueCall(name, began_at, source.definition(method))

    def _end_call(self, call: trace.QueueCall, idle_polls: int = 0) -> None:
        self.stats["steps"] += 1
        self.bench.device.observe()
        self.bench.trace.emit(call)
        self.settle(polled=call.name == "poll", seconds=stall_seconds(idle_polls))

    def poll(self, action: Poll, idle_polls: int = 0) -> None:
        numbers, call = self._call("poll")
        self.bench.device.observe()
        for number in numbers:
            known = number in range(len(self.jobs))
            job = self.jobs[number] if known else Job(f"job number {number}", [], [])
            received, sent = ([job.name], []) if job.source else ([], [job.name])
            self.bench.trace.emit(trace.Reported(call.site, received, sent))
            if self.pending.pop(job.name, None):
                self._complete(job)
        self._end_call(call, idle_polls)

    def _complete(self, job: Job) -> None:
        if job.source:
            self.bench.model.verify(self._work(job.source, job.blocks))
            self._note_compute(job.blocks)
        else:
            self.resident[job.name] = job
        self.free_blocks += job.blocks

    def flush(self, action: Flush) -> None:
        call = self._call("flush")[1]
        # A flush may leave the wait to the compute stream, whose next kernel is what matters.
        torch.get_device_module(self.bench.device.torch_device).current_stream().synchronize()
        self._end_call(call)

    def shutdown(self, action: Shutdown) -> None:
        call = self._call("shutdown")[1]
        self._note_shutdown()
        self._end_call(call)

    def drain(self) -> None:
        for idle_polls in range(_STALL_POLLS):
            if self.is_shut_down or not self.pending:
                return
            self.poll(Poll(), idle_polls)
        self.bench.trace.emit(trace.Stalled(list(self.pending), _STALL_POLLS))

    def audit(self, tier: TierModel, limit: int | None) -> None:
        for name in [] if self.is_shut_down else list(self.resident):
            self.load(Load.model_construct(job=f"(reload of {name})", source=name))
            self.drain()

    def close(self) -> None:
        if not self.is_shut_down:
            self.shutdown(Shutdown())
