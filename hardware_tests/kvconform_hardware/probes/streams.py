"""Streams and events."""

import threading

import torch

from kvconform_adapters.devices.holds import MAX_HELD_LAUNCHES
from kvconform_hardware.probes.workbench import Workbench, raw_copy


def streams_are_unordered(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    stored = bench.store()
    bench.pause()
    return stored.query() and bench.stored == 0


def a_stream_runs_in_order(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.on_host.copy_(bench.on_device, non_blocking=True)
    bench.compute(2)
    bench.module.synchronize()
    return bench.stored == 1


def a_wait_holds_back_later_work(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.side.wait_stream(bench.module.current_stream())
    stored = bench.store()
    bench.pause()
    was_held = not stored.query()
    stored.synchronize()
    return was_held and bench.stored == 1


def a_record_after_a_wait_does_not_move_it(bench: Workbench) -> bool:
    event = bench.module.current_stream().record_event()
    bench.side.wait_event(event)
    bench.session.hold("compute")
    bench.compute(1)
    event.record()
    stored = bench.store()
    bench.pause()
    return bool(stored.query())


def a_record_before_a_wait_replaces_the_last(bench: Workbench) -> bool:
    event = bench.module.current_stream().record_event()
    bench.session.hold("compute")
    bench.compute(1)
    event.record()
    bench.side.wait_event(event)
    stored = bench.store()
    bench.pause()
    return not stored.query()


def an_unrecorded_event_is_complete(bench: Workbench) -> bool:
    event = bench.module.Event()
    event.synchronize()
    bench.side.wait_event(event)
    stored = bench.store()
    bench.pause()
    return bool(event.query() and stored.query())


def a_true_query_orders_what_follows(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    computed = bench.module.current_stream().record_event()
    was_pending = not computed.query()
    bench.session.release("compute")
    while not computed.query():
        pass
    bench.store().synchronize()
    return was_pending and bench.stored == 1


def a_new_thread_starts_on_the_default_stream(bench: Workbench) -> bool:
    seen = []
    thread = threading.Thread(target=lambda: seen.append(bench.module.current_stream()))
    with bench.module.stream(bench.side):
        thread.start()
        thread.join()
    return seen == [bench.module.default_stream()]


def the_default_stream_does_not_wait_for_others(bench: Workbench) -> bool:
    bench.session.hold("compute")
    bench.compute(1)
    bench.side = bench.module.default_stream()
    stored = bench.store()
    bench.pause()
    return stored.query() and bench.stored == 0


def the_stream_pool_has_32(bench: Workbench) -> bool:
    streams = [bench.module.Stream() for _ in range(33)]
    return len(set(streams)) == 32 and streams[0] == streams[32]


def each_priority_has_its_own_pool(bench: Workbench) -> bool:
    bench.require_nvidia()
    pools = [{bench.module.Stream(priority=-n) for _ in range(33)} for n in range(4)]
    return len(set().union(*pools)) == 4 * 32


def a_stream_is_complete_only_after_all_its_work(bench: Workbench) -> bool:
    bench.held_compute()
    stream = bench.module.current_stream()
    was_pending = not stream.query()
    stream.synchronize()
    return was_pending and bool(stream.query())


def synchronizing_the_device_waits_for_every_stream(bench: Workbench) -> bool:
    bench.side.wait_event(bench.held_compute())
    stored = bench.store()
    bench.module.synchronize()
    return stored.query() and bench.stored == 1


def only_timed_and_complete_events_have_an_elapsed_time(bench: Workbench) -> bool:
    def can_be_timed(start: torch.Event, end: torch.Event) -> bool:
        try:
            return start.elapsed_time(end) >= 0
        except (RuntimeError, ValueError):
            return False

    bench.held_compute()
    timed = [bench.module.Event(enable_timing=True) for _ in range(2)]
    untimed = [bench.module.Event() for _ in range(2)]
    for event in (*timed, *untimed):
        event.record()
    while_pending = can_be_timed(*timed)
    bench.finish()
    return can_be_timed(*timed) and not while_pending and not can_be_timed(*untimed)


def generic_streams_and_events_order_work_too(bench: Workbench) -> bool:
    bench.held_compute()
    computed, bench.side = torch.Event(device=bench.device), torch.Stream(bench.device)
    computed.record(torch.accelerator.current_stream())
    bench.side.wait_event(computed)
    stored = bench.store()
    bench.pause()
    was_held = not stored.query()
    torch.accelerator.synchronize()
    are_generic = isinstance(stored, torch.Event) and isinstance(bench.side, torch.Stream)
    return was_held and are_generic and bench.stored == 1


def launching_on_a_held_stream_does_not_block(bench: Workbench) -> bool:
    def launch() -> None:
        for _ in range(MAX_HELD_LAUNCHES):
            raw_copy(bench.on_host, bench.on_device, True)

    return not bench.waits_for_compute(launch)
