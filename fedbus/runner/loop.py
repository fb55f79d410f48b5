"""Runs a coroutine from plain code, even where an event loop is running, as in a notebook."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from fedbus_broker.shell.process_tuning import SWITCH_SECONDS

T = TypeVar("T")


def run_on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs it on a new loop in another thread. Ctrl-C cancels it, and waits for its clean-up."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended = threading.Event()  # after Ctrl-C, `join` may wrongly report the thread as ended

    def drive() -> None:
        try:
            with suppress(BaseException), asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    threading.Thread(target=copy_context().run, args=(drive,), name="fedbus", daemon=True).start()
    try:
        ended.wait()
    finally:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        sys.setswitchinterval(interval)
    return task.result()
