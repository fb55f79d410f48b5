"""A trainer for devices whose ids end in a row of `w`. Each adds 1 there, and 0 is slow."""

import time

import fedbus

TRAINER = f"{__file__}:train"


def train(weights, task):
    row, w = int(task.device[-1]), weights["w"].copy()
    w[row] += 1
    time.sleep(0 if row else 0.4)
    return fedbus.Result({"w": w}, 10 + row)
