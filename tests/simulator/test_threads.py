import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvconform.core.errors import Deadlock

SCHEDULES = [(), (1,), (0, 1), (2, 0, 0, 1), (0, 0, 1, 2, 0)]


def started(target, name=None):
    thread = threading.Thread(target=target, name=name)
    thread.start()
    return thread


def interleaving(simulate, schedule):
    with simulate(schedule):
        lock, order = threading.Lock(), []

        def work(name):
            for _ in range(3):
                with lock:
                    order.append(name)

        for thread in [started(lambda name=name: work(name)) for name in "abc"]:
            thread.join()
    return "".join(order)


def test_the_schedule_alone_decides_the_order(simulate):
    orders = [interleaving(simulate, schedule) for schedule in SCHEDULES]
    assert orders == [interleaving(simulate, schedule) for schedule in SCHEDULES]
    assert orders[0] == "aaabbbccc"
    assert len(set(orders)) > 2


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_standard_primitives_work(simulate, schedule):
    with simulate(schedule) as sim, ThreadPoolExecutor(2) as pool:
        jobs, results = queue.Queue(maxsize=1), queue.SimpleQueue()
        go, changed, state = threading.Event(), threading.Condition(), []

        def double():
            go.wait()
            while (job := jobs.get()) is not None:
                results.put(2 * job)
            with changed:
                state.append("done")
                changed.notify()
            return "result"

        future = pool.submit(double)
        go.set()
        for job in (1, 2, 3, None):
            jobs.put(job)
        with changed:
            changed.wait_for(lambda: state)
        assert [results.get() for _ in range(3)] == [2, 4, 6]
        assert future.result() == "result"
    assert not sim.crashes


def test_timeouts_pass_on_the_virtual_clock(simulate):
    with simulate():
        start = time.monotonic()
        time.sleep(600)
        assert not threading.Event().wait(timeout=600)
        with pytest.raises(queue.Empty):
            queue.Queue().get(timeout=600)
        assert time.monotonic() - start == pytest.approx(1800, abs=0.01)


def test_a_held_thread_runs_before_a_timeout_on_it_fires(simulate):
    with simulate() as sim:
        sim.hold("thread")
        done = threading.Event()
        started(done.set)
        sim.settle(1)
        assert not done.is_set()
        assert done.wait(timeout=0.001)


def test_a_flag_between_threads_orders_like_a_lock(simulate):
    with simulate() as sim:
        host, data, done = torch.zeros(4, pin_memory=True), torch.ones(4, device="cuda"), []

        def store():
            host.copy_(data, non_blocking=True)
            torch.cuda.current_stream().synchronize()
            done.append(True)

        started(store)
        while not done:
            time.sleep(0.01)
        data.zero_()
    assert not sim.races


def test_a_new_thread_does_not_share_the_compute_stream(simulate):
    with simulate() as sim:
        data = torch.zeros(4, device="cuda")
        data.fill_(1)
        started(data.clone).join()
    assert sim.races


def test_a_deadlock_says_what_each_thread_waits_on(simulate):
    with simulate():
        jobs = queue.Queue()
        copier = started(lambda: jobs.get(), name="copier")
        with pytest.raises(Deadlock) as deadlock:
            copier.join()
    description, site = deadlock.value.args
    assert "thread engine waits in join" in description
    assert "thread copier waits in Queue.get" in description
    assert "copier.join()" in description
    assert site.function == "test_a_deadlock_says_what_each_thread_waits_on"
    assert not copier.is_alive()


@pytest.mark.parametrize("seconds", [0, 1, 1e9])
def test_sleeping_for_good_is_a_deadlock(simulate, seconds):
    with simulate(), pytest.raises(Deadlock):
        while True:
            time.sleep(seconds)


def test_an_error_in_a_thread_is_reported(simulate):
    with simulate() as sim:
        started(lambda: {}["missing"])
    [crash] = sim.crashes
    assert isinstance(crash.error, KeyError)
