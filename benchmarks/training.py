"""The built-in trainer beside PyTorch, on one thread: `python -m benchmarks.training [FAMILY ...]`.

Both sides do a device's work in a round: take the weights, run one shuffled epoch, and hand the
weights back. They take turns, and the best CPU time of each counts.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedbus
from benchmarks import training_models as models
from fedbus.job.submission import prepare
from fedbus_core.settings.job import Job
from fedbus_core.task import Task
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer

# The module, the shape of one example, the batch size, and the steps in an epoch.
FAMILIES = {
    "mlp": (models.mlp, (784,), 10, 60),
    "autoencoder": (models.autoencoder, (64,), 32, 60),
    "cnn1d": (models.cnn1d, (6, 64), 16, 30),
    "cnn2d": (models.cnn2d, (1, 28, 28), 10, 10),
    "batchnorm": (lambda: models.cnn2d(norm=nn.BatchNorm2d), (1, 28, 28), 10, 10),
    "groupnorm": (lambda: models.cnn2d(norm=models.group_norm), (1, 28, 28), 10, 10),
    "resnet18": (models.resnet18, (3, 32, 32), 16, 5),
    "mobilenet": (models.mobilenet, (3, 96, 96), 16, 4),
    "lstm": (lambda: models.Recurrent(nn.LSTM), (64, 6), 16, 20),
    "gru": (lambda: models.Recurrent(nn.GRU), (64, 6), 16, 20),
    "embedding": (models.BagOfWords, (32,), 32, 30),
    "transformer": (models.Transformer, (32,), 16, 10),
}


def write_job(name, folder, batch, optimizer):
    build, shape, usual_batch, steps = FAMILIES[name]
    batch, random = batch or usual_batch, np.random.default_rng(0)
    torch.manual_seed(0)
    module, shape = build(), (batch * steps, *shape)
    is_text = name in ("embedding", "transformer")
    x = random.integers(0, 1000, shape) if is_text else random.standard_normal(shape, np.float32)
    y = random.integers(0, 4, len(x))
    np.savez(folder / "data.npz", x=x, y=y)
    fedbus.export_torch(module, x[:2], folder / "model.onnx")
    job = Job(
        rounds=1,
        model={"file": "model.onnx", "autoencoder": name == "autoencoder"},
        data={"holdout": 0},
        train={"batch_size": batch, "learning_rate": 0.001, "optimizer": optimizer},
    )
    return module, torch.from_numpy(x), torch.from_numpy(y), prepare(job, folder)


def torch_round(module, state, x, y, job):
    module.load_state_dict(state)
    kind = torch.optim.Adam if job.train.optimizer == "adam" else torch.optim.SGD
    optimiser = kind(module.parameters(), lr=job.train.learning_rate)
    for rows in torch.randperm(len(x)).split(job.train.batch_size):
        optimiser.zero_grad()
        batch = x[rows]
        if job.model.autoencoder:
            nn.functional.mse_loss(module(batch), batch).backward()
        else:
            nn.functional.cross_entropy(module(batch), y[rows]).backward()
        optimiser.step()
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def compare(name, folder, options):
    module, x, y, submission = write_job(name, folder, options.batch, options.optimizer)
    brief, trainer = submission.brief, OnnxTrainer()
    state = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    task = Task(1, "device", folder / "data.npz", {})
    sides = [
        lambda: trainer.train(brief, brief.manifest.unpack(bytearray(submission.weights)), task),
        lambda: torch_round(module, state, x, y, brief.job),
    ]
    best = [float("inf")] * 2
    for _ in range(options.repeats):
        for side, run in enumerate(sides):
            start = time.process_time()
            run()
            best[side] = min(best[side], time.process_time() - start)
    ours, theirs = (1000 * seconds / FAMILIES[name][3] for seconds in best)
    batch = brief.job.train.batch_size
    print(f"| {name} | {batch} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=", ".join(FAMILIES))
    parser.add_argument("--batch", type=int, help="instead of each family's own")
    parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Family | Batch | Fedbus, ms a step | PyTorch, ms a step | Speed |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.families or FAMILIES:
            compare(name, Path(folder), options)


if __name__ == "__main__":
    main()
