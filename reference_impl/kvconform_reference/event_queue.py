"""Copies blocks between the device and pinned host memory on a background thread."""

import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Job:
    id: int
    is_store: bool
    blocks: list[int]
    slots: list[int]
    compute_done: Any
    """An event after the compute that was launched before the job was submitted."""
    copied: Any = None
    succeeded: bool = True


class EventQueue:
    """All methods are for one thread. `device_caches` are indexed by block, one per layer."""

    def __init__(self, device_caches: Sequence[torch.Tensor], num_slots: int) -> None:
        self.device = device_caches[0].device
        self.accelerator = torch.get_device_module(self.device)
        self.device_caches = device_caches
        self.host_caches = [
            torch.empty((num_slots, *cache.shape[1:]), dtype=cache.dtype, pin_memory=True)
            for cache in device_caches
        ]
        self.store_stream = self.accelerator.Stream()
        self.load_stream = self.accelerator.Stream()
        self.queued: queue.Queue[Job | None] = queue.Queue()
        self.unreported: list[Job] = []
        self.closed = False
        self.thread = threading.Thread(target=self.copy_loop, name="copy", daemon=True)
        self.thread.start()

    def submit(self, job_id: int, is_store: bool, blocks: list[int], slots: list[int]) -> None:
        if self.closed:
            raise RuntimeError("the event queue has been shut down")
        job = Job(job_id, is_store, blocks, slots, self.record_compute())
        self.unreported.append(job)
        self.queued.put(job)

    def record_compute(self) -> Any:
        # A wait binds to the record that is current when the copy thread gets round to it. With
        # one shared event, a job that is still queued would wait for later steps' compute.
        return self.accelerator.current_stream().record_event()

    def copy_loop(self) -> None:
        self.accelerator.set_device(self.device)
        while job := self.queued.get():
            try:
                self.launch(job)
            finally:
                self.queued.task_done()
        self.queued.task_done()

    def launch(self, job: Job) -> None:
        stream = self.store_stream if job.is_store else self.load_stream
        self.order_after_compute(job, stream)
        try:
            with self.accelerator.stream(stream):
                self.copy(job)
        except RuntimeError:
            job.succeeded = False
        # Also after a failure: the copies launched before it must land before it is reported.
        job.copied = stream.record_event()

    def order_after_compute(self, job: Job, stream: Any) -> None:
        # A load waits too, since a step in flight may still use its blocks for their last owner.
        stream.wait_event(job.compute_done)

    def copy(self, job: Job) -> None:
        for device, host in zip(self.device_caches, self.host_caches, strict=True):
            for block, slot in zip(job.blocks, job.slots, strict=True):
                if job.is_store:
                    host[slot].copy_(device[block], non_blocking=True)
                else:
                    device[block].copy_(host[slot], non_blocking=True)

    def is_done(self, job: Job) -> bool:
        return job.copied is not None and bool(job.copied.query())

    def poll(self) -> dict[int, bool]:
        """The jobs that have ended since the last call, and whether each succeeded."""
        done = {job.id: job.succeeded for job in self.unreported if self.is_done(job)}
        self.unreported = [job for job in self.unreported if job.id not in done]
        return done

    def flush(self) -> None:
        self.queued.join()  # a job that is still queued has no event to wait for yet
        self.wait_for_launched()

    def wait_for_launched(self) -> None:
        for job in self.unreported:
            if job.copied is not None:
                job.copied.synchronize()

    def shutdown(self) -> None:
        if not self.closed:
            self.closed = True
            self.queued.put(None)
            self.thread.join()
            self.wait_for_launched()
