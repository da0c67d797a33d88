"""Copy queues that take their time, or wait in a way of their own."""

import dataclasses
import os
import threading
import time
import weakref

import torch

from kvconform_adapters import reference
from kvconform_hardware.probes.workbench import workbench
from kvconform_reference.event_queue import EventQueue
from kvconform_reference.faulty.queues import StoreWithoutWait


def _subject(queue):
    parts = reference.Parts(queue=queue)
    return dataclasses.replace(
        reference.subject(""),
        name=f"waiting_queues:{queue.__name__}",
        queue=lambda setup, bench: reference.ReferenceQueue(parts, setup, bench),
    )


def _slow(base):
    class Slow(base):
        def submit(self, *job):
            time.sleep(float(os.environ["SUBMIT_SECONDS"]))
            super().submit(*job)

    return _subject(Slow)


def slow_and_faulty():
    return _slow(StoreWithoutWait)


def slow_and_correct():
    return _slow(EventQueue)


def _waiting(wait):
    class Waiting(EventQueue):
        def record_compute(self):
            event = super().record_compute()
            wait(event)
            return event

    return dataclasses.replace(_subject(Waiting), claims=())


def polls():
    def poll(event):
        while not event.query():
            time.sleep(0.001)

    return _waiting(poll)


def waits_through_a_thread():
    def wait(event):
        thread = threading.Thread(target=event.synchronize)
        thread.start()
        thread.join()

    return _waiting(wait)


def waits_generically():
    return _waiting(lambda event: torch.accelerator.synchronize())


# For `Session.call`.


def weak_references_to_an_event(interpreter, _):
    with workbench(interpreter) as bench:
        event = bench.side.record_event()
        return [weakref.getweakrefcount(event)]


def environment(interpreter, _):
    return dict(os.environ)


def launch_behind_a_gate(interpreter, count):
    """Whether the work was still held after so many launches."""
    with workbench(interpreter) as bench:
        computed = bench.held_compute()
        for _ in range(count):
            bench.compute(1)
        bench.pause()
        return [not computed.query()]


def is_rocm_on_an_amd_gpu(interpreter, _):
    from unittest import mock

    from vllm.platforms import current_platform

    from kvconform_adapters.vllm import platform

    answers = []
    for sees_a_gpu in (True, False):
        with (
            mock.patch("torch.version.hip", "7.1"),
            mock.patch("torch.cuda.is_available", return_value=sees_a_gpu),
        ):
            platform.claim_rocm()
        answers.append(current_platform.is_rocm())
    return answers
