import random
import sys
import threading
import weakref
from functools import partial

from fedbus_broker.shell import workers
from fedbus_broker.shell.workers import Lane, Workers
from fedbus_core.machine.machine import Work
from tests.broker.toys import in_loop, until


def lane():
    return Lane(lambda callback, value: callback(value))


def work(run, results, light=False):
    return Work(run, results.append, results.append, light)


@in_loop
async def test_each_lane_runs_and_reports_in_order():
    pool, choose = Workers(4), random.Random(0)
    lanes = [(lane(), [], []) for _ in range(50)]

    def run(ran, number):
        ran.append(number)
        return number

    for number in range(100):
        for one, ran, results in lanes:
            pool.submit(one, work(partial(run, ran, number), results, choose.random() < 0.7))
        if number % 10 == 9:
            await until(lambda count=number: len(lanes[0][2]) > count)
    await until(lambda: all(len(results) == 100 for _, _, results in lanes))
    assert all(ran == results == list(range(100)) for _, ran, results in lanes)


@in_loop
async def test_light_work_stays_on_the_loop_unless_it_must_wait():
    pool, one, results = Workers(), lane(), []
    for light in (True, False, True):
        pool.submit(one, work(threading.get_ident, results, light))
    assert results == []
    await until(lambda: len(results) == 3)
    assert [ident == threading.get_ident() for ident in results] == [True, False, False]


@in_loop
async def test_a_failure_is_reported_and_the_lane_goes_on():
    pool, one, done, failed = Workers(1), lane(), [], []
    for run in (lambda: 1 / 0, sys.exit, lambda: "fine"):
        pool.submit(one, Work(run, done.append, failed.append))
    await until(lambda: done)
    assert [type(error) for error in failed] == [ZeroDivisionError, RuntimeError]
    assert done == ["fine"]


@in_loop
async def test_threads_are_added_when_all_are_blocked_and_end_when_idle(monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.05)
    pool, results, meeting = Workers(1), [], threading.Barrier(12, timeout=20)

    def meet():
        meeting.wait()
        return threading.current_thread()

    for _ in range(12):
        pool.submit(lane(), work(meet, results))
    await until(lambda: len(results) == 12)
    await until(lambda: not any(thread.is_alive() for thread in results))
    pool.submit(lane(), work(lambda: "again", results))
    await until(lambda: results[-1] == "again")


@in_loop
async def test_finished_work_keeps_neither_its_input_nor_its_result():
    class Big:
        def run(self):
            return Big()

    pool, big = Workers(), Big()
    references = [weakref.ref(big)]
    pool.submit(lane(), Work(big.run, lambda made: references.append(weakref.ref(made)), print))
    del big
    await until(lambda: [reference() for reference in references] == [None, None], seconds=5)
