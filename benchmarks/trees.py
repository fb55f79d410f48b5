"""What a round of trees costs a device: `python -m benchmarks.trees [ROWS...]`.

The device has all of the fleet's rows, of 50 features. A level is its whole answer to a round: it
follows the last level, scores its held-out rows, sums its gradients and masks the sums.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench_fleet import table
from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus_core.blob import Blob
from fedbus_core.brief import Brief
from fedbus_core.protocol.device import Invite
from fedbus_core.secure.crypto import PrivateKey
from fedbus_core.secure.holders import VouchedHolder
from fedbus_core.secure.terms import Masking
from fedbus_core.task import Task
from fedbus_core.trees.forest import BINNING_ROUNDS, Forest
from fedbus_edge_client.round.local_update import LocalUpdate
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer
from fedbus_edge_client.trees.booster import Booster
from fedbus_fl_server.trees.binning import Binning
from fedbus_fl_server.trees.growth import Growth

FEATURES, LEVELS = 50, 21


def write_data(path, rows, classes):
    """A ninth more, since a tenth is held out."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows * 10 // 9, FEATURES), np.float32)
    y = np.tanh(x[:, :10]) @ random.standard_normal((10, classes or 1), np.float32)
    np.savez(path, x=x, y=y.argmax(1) if classes else y)


def brief_and_forest(classes):
    data = {"features": [f"x{at}" for at in range(FEATURES)]}
    data |= (
        {"classes": list(range(classes))} if classes else {"target_mean": [0], "target_std": [2]}
    )
    model = {} if classes else {"loss": "mse"}
    first = prepare(job_from({"rounds": 200, "model": model, "data": data, "trees": {}}), Path())
    holders = [VouchedHolder(role="server", id=id, key=PrivateKey().public) for id in "abc"]
    brief = first.brief.model_copy(update={"holders": tuple(holders)})
    return Brief.decode(brief.encode()), first.weights


def measure(path, rows, classes):
    write_data(path, rows, classes)
    (brief, model), device, seconds = (
        brief_and_forest(classes),
        LocalUpdate("d", OnnxTrainer(), path),
        [],
    )
    unmasked = Booster()
    for round in range(BINNING_ROUNDS + LEVELS):
        invite = Invite.model_construct(
            job="j",
            round=round,
            duty="trees",
            brief=Blob.of(b""),
            weights=Blob.of(model),
            masking=Masking(sum=round),
        )
        began = time.process_time()
        said = device.run(invite, brief, model).announcement
        seconds.append(time.process_time() - began)
        assert said.masked.parts, said.failure
        # The fleet's part, from the same sums without their masks.
        forest = Forest.decode(model)
        task = Task(round, "d", path, {})
        *_, sums = unmasked.sums(brief, forest, task)
        step = Binning if forest.bins.rounds_left else Growth
        model = step(brief.job, forest).grown(sums, said.examples)
    first, *levels = seconds[BINNING_ROUNDS:]
    return {
        "Rows": f"{rows:,}",
        "Target": f"{classes} classes" if classes else "a number",
        "A level, ms": f"{1000 * statistics.mean(levels):.0f}",
        "The slowest": f"{1000 * max(levels):.0f}",
        "The first, which bins the rows": f"{1000 * first:.0f}",
        "A round of binning": f"{1000 * statistics.mean(seconds[1:BINNING_ROUNDS]):.0f}",
    }


if __name__ == "__main__":
    sizes = [int(rows) for rows in sys.argv[1:]] or [100_000, 1_000_000]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "d.npz")
        table([measure(file, rows, classes) for rows in sizes for classes in (0, 2, 7, 26)])
