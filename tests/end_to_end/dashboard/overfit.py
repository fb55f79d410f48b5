"""A trainer whose one weight counts the rounds. Its `error` is lowest after round 2."""

import json

import numpy as np

import fedbus

TRAINER = f"{__file__}:train"
MARKUP = "</script><img src=x onerror=alert(1)><!--$data"
LABELS = [0, 0, 0, 1] * 50


def train(weights, task):
    if task.round >= task.config.get("fail_from", 99):
        raise RuntimeError("the <b>motor</b> is off")
    return fedbus.Result({"w": weights["w"] + 1}, 10, {"accuracy": 0.99})


def evaluate(weights, task):
    """Devices whose id ends in 1 take every example for the first class. Past 50, all do."""
    if task.config.get("unscored"):
        return {}
    rounds = float(weights["w"][0])
    wrong = task.device.endswith("1") or rounds > 50
    guesses = [[0.9, 0.1] if wrong or not label else [0.1, 0.9] for label in LABELS]
    extra = {"error": (rounds - 2) ** 2 + 0.5, "drift": rounds, "margin": rounds / 8}
    return fedbus.score(LABELS, probabilities=guesses, extra=extra | {"speed": 100 + rounds})


def write_job(folder, rounds, *lines, name="overfit", start=0):
    """Its weight begins at `start`."""
    np.savez(folder / "w.npz", w=np.full(1, start, np.float32))
    head = f"name = {json.dumps(name)}", f"rounds = {rounds}", 'model.file = "w.npz"'
    (folder / "job.toml").write_text("\n".join([*head, *lines]))
    return folder / "job.toml"
