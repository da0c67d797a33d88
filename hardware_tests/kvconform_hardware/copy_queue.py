"""Checks of a copy queue that look at host memory or the clock. They run in the child."""

import ctypes
import functools
import time
from typing import Any

import torch

from kvconform import trace
from kvconform.cases.format import Case
from kvconform.harness.interpreter import Interpreter
from kvconform_reference.event_queue import EventQueue

_QUEUED_STORES = ("C", "D", "E")
_SHUTDOWN_CASE = {
    "format": 1,
    "suite": "queue",
    "actions": [
        {"store": {"job": "A", "blocks": 2}},
        *["poll"] * 2,
        {"load": {"job": "B", "source": "A"}},
        *["poll"] * 2,
        {"hold": {"role": "thread"}},
        *({"store": {"job": name}} for name in _QUEUED_STORES),
        "shutdown",
        "shutdown",
        {"store": {"job": "late"}},
    ],
}


def shut_down_with_stores_queued(interpreter: Interpreter, _: None) -> dict[str, Any]:
    case = Case.model_validate(_SHUTDOWN_CASE)
    example = interpreter.start(case)
    model, pages_on_host = example.bench.model, set()

    def note_host_pages(event: trace.Executed) -> None:
        for start, end in event.writes:
            is_on_host = not any(model.pages_in((start, end)))
            # Not `string_at`, which the simulator would take for an access by the subject.
            written = (ctypes.c_char * (end - start)).from_address(start)
            if is_on_host and (page := model.identify(bytes(written))):
                pages_on_host.add(page)

    example.bench.trace.listen(trace.Executed, note_host_pages)
    for action in case.actions:
        example.apply(action)
    outcome = example.finish()
    stored = {
        name: sum(page.last.belongs_to(model.texts[name]) for page in pages_on_host)
        for name in _QUEUED_STORES
    }
    return {
        "problems": [v.message for v in outcome.violations] + outcome.unapplied,
        "inconclusive": outcome.inconclusive or outcome.refusal,
        "exercised": sorted(outcome.exercised),
        "jobs_not_whole_on_host": [
            name for name, count in stored.items() if count != len(model.layers)
        ],
    }


def _bare_round_trip(device_cache: torch.Tensor, host_cache: torch.Tensor) -> None:
    host_cache.copy_(device_cache, non_blocking=True)
    device_cache.copy_(host_cache, non_blocking=True)
    torch.get_device_module(device_cache.device).synchronize()


def _queued_round_trip(queue: EventQueue, blocks: list[int]) -> None:
    for is_store in (True, False):
        queue.submit(0, is_store, blocks, blocks)
        queue.flush()
        queue.poll()


def time_round_trip(interpreter: Interpreter, plan: dict[str, Any]) -> float:
    """Seconds for one round trip after a first that warms up, with the harness out of the way."""
    session = interpreter.device.session(trace.Trace(), ())
    session.close()
    shape = (plan["blocks"], plan["block_bytes"])
    cache = torch.ones(shape, dtype=torch.int8, device=session.torch_device)
    queue = EventQueue([cache], len(cache))
    round_trip = functools.partial(_queued_round_trip, queue, list(range(len(cache))))
    if plan["path"] == "bare":
        round_trip = functools.partial(_bare_round_trip, cache, queue.host_caches[0])
    round_trip()
    start = time.perf_counter()
    round_trip()
    seconds = time.perf_counter() - start
    queue.shutdown()
    return seconds
