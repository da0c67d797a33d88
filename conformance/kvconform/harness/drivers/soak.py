"""Sends one prompt again and again. Nothing new is stored then, so nothing should keep growing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from kvconform import trace
from kvconform.cases.actions import Abort, Reset, Step, Submit
from kvconform.rules.footprint import growth_in

if TYPE_CHECKING:
    from kvconform.harness.drivers.engine import EngineDriver

_ROUNDS = 3
_MOST_WARM_UPS = 400
_MOST_STEPS_BEFORE_AN_ABORT = 3
_SECONDS_BETWEEN_ROUNDS = 1000
"""What is kept only for a time has then expired."""


def soak(driver: EngineDriver, take_census: Callable[[], trace.Census]) -> trace.Soaked:
    setup, names = driver.setup, (f"(soak {number})" for number in itertools.count(1))
    tokens = min(max(2 * setup.alignment, driver.subject.space.span) + 2, setup.max_model_len - 2)

    def send(steps_before_an_abort: int | None) -> None:
        name = next(names)
        driver.reset(Reset())
        driver.submit(Submit(request=name, tokens=tokens, max_tokens=2, prefix="(soak)"))
        if steps_before_an_abort is not None:
            for _ in range(steps_before_an_abort):
                driver.step(Step())
            if name in driver.live:
                driver.abort(Abort(request=name))
        driver.run_until_idle()

    def after_a_round(*aborts: int) -> trace.Census:
        driver.settle(polled=False, seconds=_SECONDS_BETWEEN_ROUNDS)
        for steps in (*aborts, None):  # some connectors clean up only in a later step
            send(steps)
        return take_census()

    def rounds() -> trace.Soaked:
        completed = [after_a_round() for _ in range(_ROUNDS)]
        aborted = [after_a_round(*range(_MOST_STEPS_BEFORE_AN_ABORT)) for _ in range(_ROUNDS)]
        return trace.Soaked(completed, aborted)

    driver.run_until_idle()
    send(None)
    soaked = rounds()
    growing, last = {path for path, _ in growth_in(soaked)}, soaked.aborted[-1]
    if not growing:
        return soaked
    # A container may be emptied in batches, or be bounded by the number of the pool's blocks.
    shrunk: set[str] = set()
    for _ in range(min(setup.device_blocks, _MOST_WARM_UPS)):
        send(None)
        before, last = last, take_census()
        shrunk |= {
            path for path, size in before.entries.items() if last.entries.get(path, 0) < size
        }
        if growing <= shrunk:
            return replace(soaked, have_shrunk=shrunk)
    return replace(rounds(), have_shrunk=shrunk)
