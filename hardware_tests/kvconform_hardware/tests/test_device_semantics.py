"""Does the device behave as the simulator assumes?"""

import pytest

from kvconform.session import Session

pytestmark = pytest.mark.hardware

PROBES = (
    "streams_are_unordered",
    "a_stream_runs_in_order",
    "a_wait_holds_back_later_work",
    "a_record_after_a_wait_does_not_move_it",
    "a_record_before_a_wait_replaces_the_last",
    "an_unrecorded_event_is_complete",
    "a_true_query_orders_what_follows",
    "a_new_thread_starts_on_the_default_stream",
    "the_default_stream_does_not_wait_for_others",
    "the_stream_pool_has_32",
    "a_pinned_source_is_read_when_the_copy_runs",
    "a_pageable_source_is_read_before_the_call_returns",
    "a_blocking_copy_waits_for_its_own_stream_only",
)
PROGRAMS = 60


@pytest.mark.parametrize("probe", PROBES)
def test_probe(reference: Session, simulator: Session, probe: str) -> None:
    held = [s.call("kvconform_hardware.probes:run", probe) for s in (simulator, reference)]
    assert held == [True, True], "on the simulator, and on the device"


def test_random_programs_end_as_the_simulator_allows(
    reference: Session, simulator: Session
) -> None:
    seeds = list(range(PROGRAMS))
    outcomes = reference.call("kvconform_hardware.stream_programs:outcomes", seeds)
    observed = list(zip(seeds, outcomes, strict=True))
    assert simulator.call("kvconform_hardware.stream_programs:impossible", observed) == []
    # The control: no stream writes this value, so no order can explain it.
    forged = [(seed, [255] * len(outcome)) for seed, outcome in observed[:1]]
    assert simulator.call("kvconform_hardware.stream_programs:impossible", forged) == [0]
