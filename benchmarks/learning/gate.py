"""How often the gate releases a sound job that is run again, and a model that is 5 points worse.

Real agents with the built-in trainer, and default settings. Each seed has other first weights and
another order of examples, and is compared with the seed before it.
"""

import asyncio
import tomllib
from functools import partial
from pathlib import Path

import numpy as np

import fedbus
from benchmarks.bench_fleet import bench_fleet
from benchmarks.learning import table, trainers
from benchmarks.learning.demo import ROUNDS
from benchmarks.learning.mnist import Mnist
from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.releases import release_model
from fedbus.demo.watches import WINDOW, write_demo
from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus_model.networks import cnn1d
from tests.networks import mlp

SEEDS, DEVICES, IMAGES = 50, 10, 1000  # a tenth of each device's images is held out
WORSE = 0.05


def deal(mnist: Mnist, folder: Path) -> Path:
    """Half of a device's images are of one digit."""
    folder.mkdir()
    random = np.random.default_rng(0)
    mixed, rest = np.split(random.permutation(len(mnist.y)), [DEVICES * IMAGES // 2])
    for digit, own in enumerate(np.split(mixed, DEVICES)):
        rows = random.permutation(np.r_[own, rest[mnist.y[rest] == digit][: IMAGES // 2]])
        held_out, trained = np.split(rows, [IMAGES // 10])
        arrays = {"x": mnist.x[trained], "y": mnist.y[trained]}
        arrays |= {"x_holdout": mnist.x[held_out], "y_holdout": mnist.y[held_out]}
        np.savez(folder / f"device-{digit}.npz", **arrays)
    return folder


def spoil(weights, data: Path, seed: int):
    """With the least noise that costs `WORSE` of the accuracy on the held-out examples."""
    parts = [fedbus.load_data(file, {}, held_out=True) for file in sorted(data.iterdir())]
    x, y = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    assert len(y) == 1000
    random = np.random.default_rng(seed)
    noise = {name: random.standard_normal(w.shape, np.float32) for name, w in weights.items()}

    def noisy(size):
        return {name: w + np.float32(size) * noise[name] for name, w in weights.items()}

    def right(size):
        return (trainers.forward(noisy(size), x)[1].argmax(1) == y).sum()

    most, low, high = right(0) - WORSE * len(y), 0.0, 1.0
    for _ in range(12):  # and no finer, or an example would lie exactly between two classes
        middle = (low + high) / 2
        low, high = (low, middle) if right(middle) <= most else (middle, high)
    return noisy(high)


async def run(client: Client, submission, weights=None):
    manifest = submission.brief.manifest
    id = await client.submit(
        submission.brief, manifest.pack(weights) if weights else submission.weights
    )
    ended = await client.until(
        lambda: (state := client.state) and (state.job, state.phase) == (id, "finished"), 600
    )
    assert ended, client.waiting
    return await client.job()


async def installed(client: Client, fleet, job) -> None:
    """So that the next job is compared with this one on every device."""
    if job.held_back:
        await release_model(client, job.id, None, (), 1)
    files = [fleet[f"d{n}"].state / "release-model" for n in range(DEVICES)]
    for _ in range(6000):
        if all(file.exists() and job.id.encode() in file.read_bytes() for file in files):
            return
        await asyncio.sleep(0.01)
    raise SystemExit("The devices did not install a release.")


async def trials(fleet, folder: Path, settings, network, data: Path | None) -> list[str]:
    """`data` is given where a spoiled model is to be tried too."""
    released, slipped, accuracies = 0, 0, []
    async with Client(ConnectionOptions(fleet.url), patience=None, timeout=120) as client:
        await client.until(lambda: client.state and client.state.devices_online == DEVICES, 120)
        for seed in range(SEEDS + 1):
            (folder / "model.onnx").write_bytes(network(seed=seed))
            sound = prepare(job_from(settings | {"seed": seed}), folder)
            job = await run(client, sound)
            released += bool(seed and not job.held_back)
            accuracies.append(job.scores["accuracy"])
            await installed(client, fleet, job)
            if seed and data:
                weights = sound.brief.manifest.unpack(await client.fetch(job.weights))
                idle = settings | {"rounds": 1, "train": {"learning_rate": 1e-12}}
                job = await run(client, prepare(job_from(idle), folder), spoil(weights, data, seed))
                assert WORSE - 1e-6 <= accuracies[-1] - job.scores["accuracy"] < WORSE + 0.005
                slipped += not job.held_back
    return [
        f"{min(accuracies):.1%} to {max(accuracies):.1%}",
        f"{released} of {SEEDS}",
        f"{slipped} of {SEEDS}" if data else "",
    ]


def main(scratch: Path) -> None:
    images = deal(Mnist(scratch), scratch / "images")
    digits = {"rounds": 10, "model": {"file": "model.onnx"}, "round": {"min_devices": DEVICES}}
    file, watches = write_demo(scratch, ROUNDS)
    demo = tomllib.loads(file.read_text(encoding="utf-8"))
    table.header("Job", "Accuracy, by seed", "Run again: released", "5 points worse: released")
    for name, data, settings, network in (
        ("MNIST", images, digits, partial(mlp, trainers.LAYERS)),
        ("Demo", watches, demo, partial(cnn1d, 6, WINDOW, len(demo["data"]["classes"]))),
    ):
        with bench_fleet() as fleet:
            for number, own in enumerate(sorted(data.iterdir())):
                fleet.agent(f"d{number}", "--data", own)
            spoiled = images if data == images else None
            table.row(name, *asyncio.run(trials(fleet, scratch, settings, network, spoiled)))
