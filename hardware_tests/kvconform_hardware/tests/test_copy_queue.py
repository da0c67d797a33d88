"""The lifecycle gate for a copy queue that claims it, and the reference queue's bandwidth."""

from collections.abc import Callable
from typing import Any

import pytest

from kvconform.runner.session import Session
from kvconform_hardware.tests.conftest import OpenSession

pytestmark = pytest.mark.hardware

GATE = "kvconform_hardware.copy_queue:shut_down_with_stores_queued"
CLAIMS = {"drains-at-shutdown", "refuses-late-submissions"}
BLOCKS, BLOCK_BYTES, ROUNDS = 128, 2 << 20, 5


def test_shutdown_drains_is_idempotent_and_refuses_late_jobs(open_session: OpenSession) -> None:
    session = open_session()
    if not CLAIMS.issubset(session.subject.claims) or "queue" not in session.subject.suites:
        pytest.skip(
            f"{session.subject.name} has no queue that claims {' and '.join(sorted(CLAIMS))}"
        )
    result = session.call(GATE)
    assert (result["problems"], result["inconclusive"]) == ([], None)
    assert result["jobs_not_whole_on_host"] == []
    assert CLAIMS | {"loaded-kv-correct"} <= set(result["exercised"])


def test_the_gate_stops_a_queue_that_drops_its_jobs(open_session: OpenSession) -> None:
    result = open_session(subject="reference:dropping-shutdown").call(GATE)
    assert result["problems"]
    assert result["jobs_not_whole_on_host"]


class _ChildClock:
    """Advances by what the child measured, so that neither the pipe nor allocation is timed."""

    seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


_clock = _ChildClock()


@pytest.mark.benchmark(group="offload round trip", timer=_clock)
@pytest.mark.parametrize("path", ["bare", "event queue"])
def test_round_trip_bandwidth(
    reference: Session, benchmark: Any, path: str, note: Callable[[str, Any], None]
) -> None:
    if reference.subject.detects_races:
        pytest.skip("a simulated copy takes no time")
    is_hardware = reference.subject.device["kind"] == "hardware"
    plan = {"path": path, "blocks": BLOCKS, "block_bytes": BLOCK_BYTES if is_hardware else 64}
    times = []

    def round_trip() -> None:
        times.append(reference.call("kvconform_hardware.copy_queue:time_round_trip", plan))
        _clock.seconds += times[-1]

    benchmark.pedantic(round_trip, rounds=ROUNDS)
    assert min(times) > 0
    if is_hardware:
        note("gigabytes_per_second", round(2 * BLOCKS * BLOCK_BYTES / min(times) / 1e9, 2))
