"""CUDA graphs. A capture that fails can spoil the whole process, so no probe makes one fail."""

from collections.abc import Callable

from kvconform_hardware.probes.workbench import Workbench, overwrite, raw_copy


def _graph_that_loads_on_a_branch(bench: Workbench) -> Callable[[], None]:
    def load() -> None:
        origin = bench.module.current_stream()
        bench.side.wait_stream(origin)
        with bench.module.stream(bench.side):
            raw_copy(bench.on_device, bench.on_host, True)
        origin.wait_stream(bench.side)

    return bench.capture(load)


def only_a_replay_runs_a_captured_copy_and_reads_its_source(bench: Workbench) -> bool:
    overwrite(bench.on_host, 1)
    replay = _graph_that_loads_on_a_branch(bench)
    bench.finish()
    after_the_capture = bench.on_device.item()
    overwrite(bench.on_host, 2)
    replay()
    return (after_the_capture, bench.on_device.item()) == (0, 2)


def a_replay_waits_for_the_stream_that_launches_it(bench: Workbench) -> bool:
    replay = _graph_that_loads_on_a_branch(bench)
    overwrite(bench.on_host, 2)
    bench.held_compute(1)
    replay()
    bench.pause()
    bench.finish()
    return bench.on_device.item() == 2


def a_replay_does_not_wait_for_the_streams_that_were_captured(bench: Workbench) -> bool:
    replay = _graph_that_loads_on_a_branch(bench)
    bench.session.hold("store")
    stored = bench.store()
    replay()
    replayed = bench.module.current_stream().record_event()
    bench.pause()
    return bool(replayed.query()) and not stored.query()


def a_captured_event_cannot_be_waited_for_afterwards(bench: Workbench) -> bool:
    event = bench.module.Event()

    def record() -> None:
        raw_copy(bench.on_device, bench.on_host, True)
        event.record()

    bench.capture(record)
    try:
        bench.side.wait_event(event)
    except RuntimeError:
        return True
    return False
