"""Interpreter and allocator settings that make a daemon's event loop faster."""

import ctypes
import gc
import sys

from fedbus_core import limits

SWITCH_SECONDS = 0.0005
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def prepare_process() -> None:
    """Tunes a process whose main job is to run shells. Call it once, after the imports."""
    # The loop gives up the GIL at each system call, and by default waits 5 ms to get it back
    # from a worker that runs Python.
    sys.setswitchinterval(SWITCH_SECONDS)
    # By default glibc returns freed buffers to the kernel. The page faults from allocating them
    # again took a fifth of a round.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 * limits.MIB)
        mallopt(M_TRIM_THRESHOLD, 128 * limits.MIB)
        mallopt(M_ARENA_MAX, 1)  # so that a worker reuses what the loop has freed
    gc.set_threshold(10_000)  # most of what a message makes is freed without the collector
    gc.freeze()  # or each full collection would walk all that the imports have made
