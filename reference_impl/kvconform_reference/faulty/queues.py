from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from kvconform_reference.event_queue import EventQueue, Job


class SharedEvent(EventQueue):
    """Records one compute-done event again for every job."""

    @cached_property
    def event(self) -> Any:
        return self.accelerator.Event()

    def record_compute(self) -> Any:
        return self.accelerator.current_stream().record_event(self.event)


class StoreWithoutWait(EventQueue):
    """Stores without waiting for compute."""

    def order_after_compute(self, job: Job, stream: Any) -> None:
        if not job.is_store:
            super().order_after_compute(job, stream)


class LoadWithoutWait(EventQueue):
    """Loads without waiting for the steps in flight."""

    def order_after_compute(self, job: Job, stream: Any) -> None:
        if job.is_store:
            super().order_after_compute(job, stream)


class LoadDoneWhenLaunched(EventQueue):
    """Takes a load that has been launched for one that has landed."""

    def is_done(self, job: Job) -> bool:
        return super().is_done(job) if job.is_store else job.copied is not None


class StoreDoneWhenLaunched(EventQueue):
    """Reports a store as soon as it has been launched, and so frees its source early."""

    def is_done(self, job: Job) -> bool:
        return job.copied is not None if job.is_store else super().is_done(job)


class CudaOnly(EventQueue):
    """Names `torch.cuda` instead of the device's own module."""

    def copy_loop(self) -> None:
        torch.cuda.set_device(self.device)
        super().copy_loop()


class SwallowedFailure(EventQueue):
    """Reports a failed copy as a success."""

    def poll(self) -> dict[int, bool]:
        return dict.fromkeys(super().poll(), True)


class BlockingSubmit(EventQueue):
    """Makes the engine's thread wait for compute."""

    def record_compute(self) -> Any:
        event = super().record_compute()
        event.synchronize()
        return event


class PageableTier(EventQueue):
    """Does not pin the host's memory."""

    def __init__(self, device_caches: Sequence[torch.Tensor], num_slots: int) -> None:
        super().__init__(device_caches, num_slots)
        self.host_caches = [torch.empty(c.shape, dtype=c.dtype) for c in self.host_caches]


class ShallowFlush(EventQueue):
    """Flushes what has been launched, and misses what is still queued."""

    def flush(self) -> None:
        self.wait_for_launched()


class DroppingShutdown(EventQueue):
    """Drops the jobs that are still queued at shutdown."""

    def launch(self, job: Job) -> None:
        if not self.closed:
            super().launch(job)


class SilentAfterShutdown(EventQueue):
    """Accepts a job after shutdown, and never runs it."""

    def submit(self, job_id: int, is_store: bool, blocks: list[int], slots: list[int]) -> None:
        if not self.closed:
            super().submit(job_id, is_store, blocks, slots)


class RaisesAfterAFailedStore(EventQueue):
    """Takes it that a copy to the host cannot fail."""

    def is_done(self, job: Job) -> bool:
        if job.is_store and not job.succeeded:
            raise RuntimeError("a store has failed")
        return super().is_done(job)
