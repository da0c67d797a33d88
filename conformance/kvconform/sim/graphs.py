"""CUDA graphs, as far as a ring of weights needs them. `torch.cuda.graph` itself stays refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvconform.sim.simulation import DeviceError, Simulation, unpooled_handles
from kvconform.sim.streams import Mark, StreamQueue


class CapturedRecord(NamedTuple):
    """What an event holds after it was recorded in a capture."""

    capture: "Capture"
    stream: StreamQueue
    position: int


class _Replay:
    """A graph runs its branches on streams of its own, not on those it was captured on."""

    def __init__(self, handles: dict[StreamQueue, int]) -> None:
        self.handles = handles
        self.marks: dict[CapturedRecord, Mark] = {}


class Capture:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._origin = simulation, simulation.stream()
        self._steps: list[Callable[[_Replay], Any]] = []
        self._launched = {self._origin: 0}
        """For each stream in the capture, how many operations it has."""
        self._seen: dict[StreamQueue, dict[StreamQueue, int]] = {self._origin: {}}
        """For each stream, how many of each other's operations it has waited for."""
        self._seen_at: dict[CapturedRecord, dict[StreamQueue, int]] = {}

    def takes(self, stream: StreamQueue) -> bool:
        return stream in self._launched

    def add_launch(self, stream: StreamQueue, launch: Callable[..., Any]) -> None:
        self._launched[stream] += 1
        self._steps.append(lambda replay: launch(handle=replay.handles[stream]))

    def record(self, stream: StreamQueue) -> CapturedRecord:
        record = CapturedRecord(self, stream, len(self._steps))
        self._seen_at[record] = self._seen[stream] | {stream: self._launched[stream]}

        def step(replay: _Replay) -> None:
            replay.marks[record] = self._simulation.record(replay.handles[stream])

        self._steps.append(step)
        return record

    def wait(self, stream: StreamQueue, record: CapturedRecord) -> None:
        """A stream joins the capture by waiting for an event in it."""
        self._launched.setdefault(stream, 0)
        seen = self._seen.setdefault(stream, {})
        seen |= {other: max(n, seen.get(other, 0)) for other, n in self._seen_at[record].items()}
        wait = self._simulation.wait
        self._steps.append(lambda replay: wait(replay.handles[stream], replay.marks[record]))

    def end(self) -> Callable[[], None]:
        seen = self._seen[self._origin]
        branches = {stream: n for stream, n in self._launched.items() if stream is not self._origin}
        if any(seen.get(stream, 0) < count for stream, count in branches.items()):
            raise DeviceError("CUDA error: capturing stream has unjoined work")
        handles = {stream: next(unpooled_handles) for stream in branches}

        def replay() -> None:
            run = _Replay(handles | {self._origin: self._simulation.stream().actor})
            for step in self._steps:
                step(run)

        return replay


def wait_for(simulation: Simulation, handle: int | None, record: CapturedRecord | Mark) -> bool:
    """Makes the wait if a capture has to do with it, and says whether one has."""
    capture, stream = simulation.capture, simulation.stream(handle)
    if isinstance(record, CapturedRecord):
        if record.capture is not capture:
            raise DeviceError("CUDA error: the event was last recorded in a capture that is over")
        record.capture.wait(stream, record)
        return True
    if capture and capture.takes(stream):
        raise DeviceError("CUDA error: dependency created on uncaptured work in another stream")
    return False


def capture(simulation: Simulation, launch: Callable[[], object]) -> Callable[[], None]:
    simulation.synchronize_device()  # as `torch.cuda.graph` does
    simulation.capture = recording = Capture(simulation)
    try:
        launch()
    finally:
        simulation.capture = None
    return recording.end()
