"""The trainer of the pinned jobs. The archives hold its results, so its arithmetic cannot change.

It notes each training in the folder `task.data`, and waits while a hold is there for that training.
"""

import time
from contextlib import contextmanager

import numpy as np

import fedbus

TRAINER = f"{__file__}:train"
INITIAL = np.linspace(-1, 0, 8, dtype=np.float32)
GOAL = 2.0


def number(device):
    return int(device.rpartition("-")[2])


def examples(device):
    return 10 + 3 * number(device)


def step(w, device, round):
    """A quarter of the way to a point near the goal, which differs by device and by round."""
    near = GOAL + 0.5 * np.sin(np.arange(w.size) + 2 * number(device) + 5 * round)
    return (w + 0.25 * (near - w)).astype(np.float32)


def train(weights, task):
    with (task.data / "trained").open("a") as file:
        print(task.device, task.round, file=file)
    while (task.data / f"hold-{task.device}-{task.round}").exists():
        time.sleep(0.01)
    return fedbus.Result({"w": step(weights["w"], task.device, task.round)}, examples(task.device))


def evaluate(weights, task):
    """`loss` falls in every round. `size` falls in the first, and then grows."""
    w = weights["w"]
    return {"loss": float(np.mean((w - GOAL) ** 2)), "size": float(abs(w.mean()))}


@contextmanager
def held(folder, round, *devices):
    """These devices cannot finish training in this round until the block ends."""
    holds = [folder / f"hold-{device}-{round}" for device in devices]
    for hold in holds:
        hold.touch()
    yield
    for hold in holds:
        hold.unlink()


def trained_in(folder, round):
    """The devices that have begun to train in this round, once for each time."""
    notes = folder / "trained"
    lines = notes.read_text().splitlines() if notes.exists() else []
    return sorted(line.split()[0] for line in lines if line.endswith(f" {round}"))
