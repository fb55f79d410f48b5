"""Runs machines' work on threads: in order for each machine, side by side for different ones."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from fedbus_core.machine.machine import Work

Completion = tuple[Callable[[Any], None], Any]  # `done` and a result, or `failed` and an exception

WATCH_SECONDS = 0.05
IDLE_SECONDS = 10.0  # a thread with nothing to do for this long ends
MOST_THREADS = 1024


class Lane:
    """One machine's queue of work. `report` is called on the loop with each result, in order."""

    __slots__ = ("closed", "in_flight", "queue", "report")

    def __init__(self, report: Callable[[Callable[[Any], None], Any], None]) -> None:
        self.report = report
        self.queue: deque[Work] = deque()  # its head is running, or is next for a thread
        self.in_flight = 0  # given to threads and not yet reported
        self.closed = False  # work that has not begun is dropped


class Workers:
    """A thread pool that grows and shrinks with the work. Shells on one event loop may share it."""

    def __init__(self, threads: int | None = None) -> None:
        """`threads` compute at once; by default, one for each core."""
        self._usual = threads or max(os.cpu_count() or 1, 2)  # one may spin in a hung trainer
        self._ready: SimpleQueue[Lane] = SimpleQueue()
        self._completions: deque[tuple[Lane, bool, Completion]] = deque()
        self._waking = False
        self._watching = False
        self._reported = 0
        self._lock = threading.Lock()  # guards the lanes' queues and these two counts
        self._threads = 0
        self._busy_lanes = 0

    def submit(self, lane: Lane, work: Work) -> None:
        loop = asyncio.get_running_loop()
        if work.light and not lane.in_flight:
            self._completions.append((lane, False, _run(work)))
            if not self._waking:
                self._waking = True
                loop.call_soon(self._report)
            return
        lane.in_flight += 1
        with self._lock:
            lane.queue.append(work)
            if len(lane.queue) > 1:
                return
            self._busy_lanes += 1
            self._ready.put(lane)
            if self._busy_lanes <= self._threads:
                return
            if self._threads < self._usual:
                self._add_thread(loop)
            elif not self._watching:
                self._watch(loop)

    def _report(self) -> None:
        self._waking = False
        for _ in range(len(self._completions)):  # new ones wait, so as not to starve the loop
            lane, was_in_flight, completion = self._completions.popleft()
            lane.in_flight -= was_in_flight
            self._reported += was_in_flight
            lane.report(*completion)

    def _add_thread(self, loop: asyncio.AbstractEventLoop) -> None:
        self._threads += 1
        # A daemon, so that a trainer that hangs does not keep the process from ending.
        threading.Thread(target=self._serve, args=(loop,), name="fedbus-work", daemon=True).start()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            try:
                lane = self._ready.get(timeout=IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if self._busy_lanes < self._threads:
                        self._threads -= 1
                        return
                continue
            completion = None if lane.closed else _run(lane.queue[0])
            with self._lock:
                lane.queue.popleft()
                if completion:
                    self._completions.append((lane, True, completion))
                if lane.queue:
                    self._ready.put(lane)
                else:
                    self._busy_lanes -= 1
            del lane, completion
            if not self._waking:
                self._waking = True
                try:
                    loop.call_soon_threadsafe(self._report)
                except RuntimeError:  # the loop has closed
                    return

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """While work is waiting, adds threads whenever the existing ones are all blocked."""
        began, reported = time.monotonic(), self._reported
        process_began, loop_began = time.process_time(), time.thread_time()

        def look() -> None:
            passed = time.monotonic() - began
            process = (time.process_time() - process_began) / passed  # in cores
            threads = process - (time.thread_time() - loop_began) / passed
            blocked = threads < 0.1 and (process < 0.2 or reported == self._reported)
            with self._lock:
                if blocked:
                    wanted = min(2 * self._threads, self._busy_lanes, MOST_THREADS)
                    for _ in range(wanted - self._threads):
                        self._add_thread(loop)
                self._watching = False
                if self._busy_lanes > self._threads:
                    self._watch(loop)

        self._watching = True
        loop.call_later(WATCH_SECONDS, look)


def _run(work: Work) -> Completion:
    try:
        return work.done, work.run()
    except Exception as error:
        return work.failed, error
    except BaseException as error:
        if threading.current_thread() is threading.main_thread():
            raise
        # Such as a trainer that calls sys.exit, which would end the thread in silence.
        return work.failed, RuntimeError(f"raised {error!r}")
