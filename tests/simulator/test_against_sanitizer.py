"""torch's own stream sanitizer, fed by hand, is an independent oracle for the race detector.

It knows only whole buffers and has no hook for `query()`, so the programs use neither.
"""

import random

import torch
from torch.cuda._sanitizer import EventHandler

STREAMS, EVENTS, BUFFERS = 3, 3, 3
KINDS = ["kernel"] * 4 + ["record", "wait"] * 3 + ["event-sync", "stream-sync", "device-sync"]


def program(rng):
    return [
        (
            rng.choice(KINDS),
            rng.randrange(STREAMS),
            rng.randrange(max(EVENTS, BUFFERS)),
            rng.random() < 0.4,
        )
        for _ in range(rng.randint(3, 14))
    ]


def races_by_sanitizer(instructions):
    handler = EventHandler()
    for stream in range(1, STREAMS):
        handler._handle_stream_creation(stream)
    for number in range(max(EVENTS, BUFFERS)):
        handler._handle_event_creation(number)
        handler._handle_memory_allocation(number)
    for position, (kind, stream, number, writes) in enumerate(instructions):
        if kind == "kernel":
            read, written = (set(), {number}) if writes else ({number}, set())
            if handler._handle_kernel_launch(stream, read, written, set(), kind, {number: []}):
                return position
        elif kind == "record":
            handler._handle_event_record(number, stream)
        elif kind == "wait":
            handler._handle_event_wait(number, stream)
        elif kind == "event-sync":
            handler._handle_event_synchronization(number)
        elif kind == "stream-sync":
            handler._handle_stream_synchronization(stream)
        else:
            handler._handle_device_synchronization()
    return None


def races_on_simulator(simulate, instructions, schedule):
    with simulate(schedule) as sim:
        streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        events = [torch.cuda.Event() for _ in range(EVENTS)]
        buffers = [torch.zeros(1, dtype=torch.int8, device="cuda") for _ in range(BUFFERS)]
        for position, (kind, stream, number, writes) in enumerate(instructions):
            with streams[stream]:
                if kind == "kernel" and writes:
                    sim.write("write", [(buffers[number].data_ptr(), bytes([position + 1]))])
                elif kind == "kernel":
                    sim.compare("read", [(buffers[number].data_ptr(), b"\0")], lambda _: None)
                elif kind == "record":
                    events[number].record()
                elif kind == "wait":
                    events[number].wait()
                elif kind == "event-sync":
                    events[number].synchronize()
                elif kind == "stream-sync":
                    streams[stream].synchronize()
                else:
                    torch.cuda.synchronize()
    return bool(sim.races)


def test_the_first_race_is_where_the_sanitizer_finds_it(simulate):
    rng, racy = random.Random(0), 0
    for _ in range(1000):
        instructions = program(rng)
        schedule = [rng.randrange(4) for _ in range(5)]
        first = races_by_sanitizer(instructions)
        assert not races_on_simulator(simulate, instructions[:first], schedule), instructions
        if first is not None:
            racy += 1
            assert races_on_simulator(simulate, instructions[: first + 1], schedule), instructions
    assert 100 < racy < 900
