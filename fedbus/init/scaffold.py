"""`fedbus init`: a job and a model for a sample of the user's data."""

import io
import math
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from fedbus.init.data_profile import MADE_UP_TARGET, DataProfile, made_up_csv, profile_data
from fedbus.runner.partition.devices import DEFAULT_DEVICES, reading
from fedbus.toml_file import toml_text
from fedbus_core.errors import FedbusError
from fedbus_edge_client.data.csv.cells import listed, quoted
from fedbus_model.networks import mlp

TemplateName = Literal["onnx", "torch", "numpy"]

TEMPLATES = Path(__file__).with_name("templates")
HIDDEN = 64  # units in a hidden layer
ROUNDS = 20
STEPS = 20  # that a device should take in a round, at least
ROWS_FOR_A_DEVICE = 25  # at least, in the run that is suggested
IMBALANCE = 4  # classes are weighted once the commonest has this many times the rarest's rows
HEAVIEST = 50  # class weight, so that one stray label does not steer the model


def init(folder: Path, *, data: Path | None, target: str | None, template: TemplateName) -> str:
    """Writes the files, if none of them is there yet, and returns what to tell the user."""
    files: dict[str, bytes] = {}
    if data is not None:
        with reading(data):
            profile = profile_data(data, target)
    elif target is not None:
        raise FedbusError("--target names a column of your data. Add --data SAMPLE.csv.")
    else:
        data, files["sample.csv"] = folder / "sample.csv", made_up_csv().encode()
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, data.name)).write_bytes(files[data.name])
            profile = profile_data(path, MADE_UP_TARGET)

    devices = min(DEFAULT_DEVICES, max(2, profile.rows // ROWS_FOR_A_DEVICE))
    tables = _job(folder, profile, template, profile.rows // devices)
    files["job.toml"] = "".join(toml_text(keys, name) for name, keys in tables.items()).encode()
    command = ["fedbus", "run", str(folder / "job.toml"), "--data", str(data)]
    if devices != DEFAULT_DEVICES and not data.is_dir():
        command += ["--devices", str(devices)]
    if template == "onnx":
        files["model.onnx"] = _model(profile)
    else:
        files["weights.npz"] = _weights(profile)
        files["trainer.py"] = (TEMPLATES / f"{template}_trainer.py.txt").read_bytes()
        command += ["--trainer", f"{folder / 'trainer.py'}:train"]
    _write_new(folder, files)
    lines = [f"Wrote {', '.join(files)} in {folder}.", *_findings(profile)]
    if "sample.csv" in files:
        lines.append("The sample is made up. Start from your own with --data and --target.")
    return "\n".join([*lines, "", "Train it:", f"  {shlex.join(command)}"])


def _job(
    folder: Path, profile: DataProfile, template: TemplateName, rows: int
) -> dict[str, dict[str, Any]]:
    """The job file's tables, for devices that each have `rows` rows."""
    batch = min(256, max(16, rows // 100))
    epochs = min(10, math.ceil(STEPS * batch / max(rows, 1)))
    model: dict[str, Any] = {"file": "model.onnx" if template == "onnx" else "weights.npz"}
    train: dict[str, Any] = {"epochs": epochs, "batch_size": batch, "learning_rate": 0.05}
    extra: dict[str, Any] = {}
    if profile.labels:
        if weights := _class_weights(profile):
            (model if template == "onnx" else extra)["class_weights"] = weights
    elif template == "onnx":
        # Adam's steps do not depend on the target's unit, unless its squares are all but zero.
        model["loss"] = "mse" if profile.target_scale > 0.01 else "mae"
        train |= {"learning_rate": 0.003, "optimizer": "adam"}
    else:
        model["loss"] = "mse"
        train["learning_rate"] = 0.01
        extra = {"target_mean": profile.target_mean, "target_scale": profile.target_scale}
    data: dict[str, Any] = {"target": profile.target, "features": profile.features}
    if profile.labels:
        data["classes"] = list(profile.labels)
    data |= {"mean": profile.mean, "scale": profile.scale, "holdout": 0.1}
    name = folder.resolve().name.encode(errors="replace").decode()[:100] or "job"
    top = {"name": name, "rounds": ROUNDS}
    return {"": top, "model": model, "data": data, "train": train, "train.extra": extra}


def _class_weights(profile: DataProfile) -> list[float] | None:
    """Weights that make each class count the same, or None if the classes are balanced enough."""
    rows = list((profile.labels or {}).values())
    if not rows or max(rows) < IMBALANCE * min(rows):
        return None
    return [float(f"{min(HEAVIEST, sum(rows) / len(rows) / own):.3g}") for own in rows]


def _model(profile: DataProfile) -> bytes:
    network = mlp([len(profile.features), HIDDEN, HIDDEN, len(profile.labels or [profile.target])])
    if profile.labels:
        return network
    # The layers learn a target of unit spread, and two constants put it in the column's unit.
    model = onnx.load_from_string(network)
    graph = model.graph
    output, graph.node[-1].output[0] = graph.output[0].name, "standard"
    for name, value in ("target_scale", profile.target_scale), ("target_mean", profile.target_mean):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float32), name))
    graph.node.append(onnx.helper.make_node("Mul", ["standard", "target_scale"], ["spread"]))
    graph.node.append(onnx.helper.make_node("Add", ["spread", "target_mean"], [output]))
    return bytes(model.SerializeToString())


def _weights(profile: DataProfile) -> bytes:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    outputs = len(profile.labels or [profile.target])
    for name, shape in ("hidden", (HIDDEN, len(profile.features))), ("output", (outputs, HIDDEN)):
        bound = shape[1] ** -0.5
        arrays[f"{name}.weight"] = random.uniform(-bound, bound, shape).astype(np.float32)
        arrays[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    if there := [name for name in files if os.path.lexists(folder / name)]:
        raise FedbusError(f"{folder} already has {', '.join(there)}. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                file.write(content)
    except OSError as error:
        raise FedbusError(f"Cannot write in {folder}: {error.strerror}. Name another.") from None


def _findings(profile: DataProfile) -> list[str]:
    kind = f"one of {listed(list(profile.labels))}" if profile.labels else "a quantity"
    lines = [
        f"The model predicts {quoted(profile.target)}, {kind}.",
        f"It reads {listed(profile.features)}, scaled as in the sample's {profile.rows:,} rows.",
    ]
    if profile.left_out:
        columns = (f"{quoted(name)} (holds {what})" for name, what in profile.left_out.items())
        lines.append(f"Left out: {', '.join(columns)}.")
    if profile.skipped_rows:
        lines.append(
            f"Rows with an empty cell are skipped: {profile.skipped_rows:,} of the sample."
        )
    if _class_weights(profile):
        lines.append("Some classes are rare, so class_weights makes them count for more.")
    return lines
