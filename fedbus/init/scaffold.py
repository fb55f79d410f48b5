"""`fedbus init`: a job and a model for a sample of the user's data."""

import io
import math
import os
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedbus.atomic_file import atomic_write, make_folder, open_folder
from fedbus.init.arrays import array_files, profile_arrays
from fedbus.init.data_profile import DataProfile, profile_data
from fedbus.init.made_up import MADE_UP_TARGET, made_up_csv
from fedbus.init.network import HIDDEN, network_for
from fedbus.init.options import InitOptions
from fedbus.init.trees import tree_tables
from fedbus.runner.partition.devices import DEFAULT_DEVICES, reading
from fedbus.toml_file import toml_text
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.secure import SecureSettings
from fedbus_edge_client.data.cells.names import listed, quoted

TemplateName = Literal["onnx", "trees", "torch", "numpy"]

OWN_TRAINERS = "torch", "numpy"
TEMPLATES = Path(__file__).with_name("templates")
ROUNDS = 20
STEPS = 20  # that a device should take in a round, at least
EXAMPLES_FOR_A_DEVICE = 25  # at least, in the run that is suggested
SPANS_FOR_A_DEVICE = 16  # and of a series, this many times the rows of one example
WINDOWS_FOR_A_DEVICE = 1000  # that the stride should leave
LONG_SERIES = 50_000  # rows on a device, from which a forecast does not train on every window
IMBALANCE = 4  # classes are weighted once the commonest has this many times the rarest's rows
HEAVIEST = 50  # class weight, so that one stray label does not steer the model


def init(
    folder: Path, *, data: Path | None, options: InitOptions, template: TemplateName = "onnx"
) -> str:
    """Writes the files, if none of them is there yet, and returns what to tell the user."""
    files: dict[str, bytes] = {}
    if options.classes:
        raise FedbusError("--classes is for --from-fleet. A sample shows its own classes.")
    if data is not None:
        with reading(data):
            arrays = array_files(data) if template == "trees" else []
            profile = (
                profile_arrays(data, arrays, options) if arrays else profile_data(data, options)
            )
    elif options != InitOptions():
        raise FedbusError(
            "These options describe your data. Add --data SAMPLE.csv, or --from-fleet."
        )
    else:
        data, files["sample.csv"] = folder / "sample.csv", made_up_csv().encode()
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, data.name)).write_bytes(files[data.name])
            profile = profile_data(path, InitOptions(target=MADE_UP_TARGET))

    span = (options.window or 0) + (options.horizon or 0)
    least = max(EXAMPLES_FOR_A_DEVICE, SPANS_FOR_A_DEVICE * span)
    fewest = SecureSettings().min_devices if template == "trees" else 2
    devices = min(DEFAULT_DEVICES, max(fewest, profile.examples // least))
    sharing = min(devices, len(os.listdir(data))) if data.is_dir() else devices
    command = ["fedbus", "run", str(folder / "job.toml"), "--data", str(data)]
    if devices != DEFAULT_DEVICES and not data.is_dir():
        command += ["--devices", str(devices)]
    if template in OWN_TRAINERS:
        command += ["--trainer", f"{folder / 'trainer.py'}:train"]
    lines = write_job(folder, profile, template, sharing, files)
    if "sample.csv" in files:
        lines.append("The sample is made up. Start from your own with --data and --target.")
    return "\n".join([*lines, "", "Train it:", f"  {shlex.join(command)}"])


def write_job(
    folder: Path,
    profile: DataProfile,
    template: TemplateName,
    devices: int,
    files: Mapping[str, bytes] = {},
    tables: Mapping[str, dict[str, Any]] = {},
) -> list[str]:
    """For `devices` that share the examples, with further `files` and `tables` of the job file.

    Returns the lines to tell the user.
    """
    tables = {**_job(folder, profile, template, profile.examples // devices), **tables}
    job = "".join(toml_text(keys, name) for name, keys in tables.items())
    files = {**files, "job.toml": job.encode()}
    if template == "onnx":
        files["model.onnx"] = network_for(profile)
    elif template in OWN_TRAINERS:
        files["weights.npz"] = _weights(profile)
        files["trainer.py"] = (TEMPLATES / f"{template}_trainer.py.txt").read_bytes()
    _write_new(folder, files)
    return [f"Wrote {', '.join(files)} in {folder}.", *_findings(profile, template)]


def _job(
    folder: Path, profile: DataProfile, template: TemplateName, rows: int
) -> dict[str, dict[str, Any]]:
    """The job file's tables, for devices that each have `rows` rows."""
    data = profile.keys | {"holdout": 0.1}
    if not profile.labels:
        data |= {"target_mean": profile.target_mean, "target_std": profile.target_scale}
    if "window" in data:
        data["stride"] = _stride(profile.settings, rows)
    name = folder.resolve().name.encode(errors="replace").decode()[:100] or "job"
    if template == "trees":
        return tree_tables(name, data, profile, _class_weights(profile))
    examples = max(rows // data.get("stride", 1), 1)
    batch = min(256, max(16, examples // 100))
    epochs = min(10, math.ceil(STEPS * batch / examples))
    model: dict[str, Any] = {"file": "model.onnx" if template == "onnx" else "weights.npz"}
    train: dict[str, Any] = {"epochs": epochs, "batch_size": batch, "learning_rate": 0.05}
    extra: dict[str, Any] = {}
    if profile.labels:
        if weights := _class_weights(profile):
            (model if template == "onnx" else extra)["class_weights"] = weights
        if template == "onnx" and "window" in data:
            train |= {"learning_rate": 0.02, "momentum": 0.9}
        elif template == "onnx":  # long steps at first, and short ones so that rare classes settle
            train |= {"learning_rate": 0.1, "decay": 0.93, "decay_rounds": ROUNDS}
    elif template == "onnx":
        # Adam's steps do not depend on the target's unit, unless its squares are all but zero.
        model["loss"] = "mse" if min(profile.target_scale) > 0.01 else "mae"
        if len(profile.target_scale) > 1:
            model |= {"loss": "mse", "target_scale": list(profile.target_scale)}
        train |= {"learning_rate": 0.001 if "window" in data else 0.003, "optimizer": "adam"}
    elif len(profile.target_mean) > 1:
        raise FedbusError(f"The {template} template predicts one column. Give --target one.")
    else:
        model["loss"] = "mse"
        train["learning_rate"] = 0.01 / math.sqrt(data.get("window", 1))
        extra = {"target_mean": profile.target_mean[0], "target_scale": profile.target_scale[0]}
    if template != "onnx" and "gaps" in data:
        data["gaps"] = "fill"  # only the ONNX networks take NaN
    # Devices that differ pull the model apart, and momentum keeps what their updates share.
    # A quantity is learnt in fewer rounds, so much momentum would overshoot it.
    momentum = 0.7 if profile.labels else 0.3 if "horizon" in data else 0.5
    return {
        "": {"name": name, "rounds": ROUNDS},
        "model": model,
        "data": {key: data[key] for key in DataSettings.model_fields if key in data},
        "train": train,
        "train.extra": extra,
        "aggregate": {"optimizer": "momentum", "momentum": momentum},
    }


def _stride(settings: DataSettings, rows: int) -> int:
    assert settings.window
    if settings.horizon:  # a prime, so that every hour of the day and every weekday is forecast
        return 1 if rows < LONG_SERIES else 11
    return max(1, min(settings.window // 2, rows // WINDOWS_FOR_A_DEVICE))


def _class_weights(profile: DataProfile) -> list[float] | None:
    """Weights that make each class count the same, or None if the classes are balanced enough."""
    rows = list((profile.labels or {}).values())
    if not rows or max(rows) < IMBALANCE * min(rows):
        return None
    return [float(f"{min(HEAVIEST, sum(rows) / len(rows) / own):.3g}") for own in rows]


def _weights(profile: DataProfile) -> bytes:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    inputs = len(profile.keys["features"]) * profile.keys.get("window", 1)
    outputs = len(profile.labels or profile.target_mean)
    for name, shape in ("hidden", (HIDDEN, inputs)), ("output", (outputs, HIDDEN)):
        bound = shape[1] ** -0.5
        arrays[f"{name}.weight"] = random.uniform(-bound, bound, shape).astype(np.float32)
        arrays[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def check_vacant(folder: Path, files: Iterable[str]) -> None:
    if there := [name for name in files if os.path.lexists(folder / name)]:
        raise FedbusError(f"{folder} already has {', '.join(there)}. Name another folder.")


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    check_vacant(folder, files)
    try:
        make_folder(folder)
        with open_folder(folder) as descriptor:
            for name, content in files.items():
                with atomic_write(descriptor, name, 0o666) as file:
                    file.write(content)
    except OSError as error:
        raise FedbusError(f"Cannot write in {folder}: {error.strerror}. Name another.") from None


def _findings(profile: DataProfile, template: TemplateName) -> list[str]:
    data = profile.settings
    kind = f"one of {listed(list(profile.labels))}" if profile.labels else "a quantity"
    kind = "each a quantity" if len(data.targets) > 1 else kind
    ahead = f", {data.horizon} row{'s' * (data.horizon > 1)} ahead" if data.horizon else ""
    unit = f"windows of {data.window} rows" if data.window and profile.dataset else "rows"
    how = "found" if template == "trees" else "scaled as"
    source = "sample" if profile.dataset else "fleet"
    lines = [
        f"The model predicts {listed(data.targets)}, {kind}{ahead}.",
        f"It reads {listed(data.features or ())}, "
        f"{how} in the {source}'s {profile.examples:,} {unit}.",
    ]
    lines += [
        f"{quoted(name)} is a category: {listed(values)}."
        for name, values in (data.categories or {}).items()
    ]
    if data.window and data.time:
        lines.append(f"No window spans a pause in {listed(data.times)}.")
    if data.series:
        lines.append(f"Each {quoted(data.series)} is a series of its own.")
    if profile.left_out:
        columns = (f"{quoted(name)} (holds {what})" for name, what in profile.left_out.items())
        lines.append(f"Left out: {', '.join(columns)}.")
    lines += profile.notes
    if data.gaps != "skip":
        how = "gets a branch of its own" if template == "trees" else "is filled"
        lines.append(f"A gap in a feature {how}, and the row is used.")
    if _class_weights(profile):
        lines.append("Some classes are rare, so class_weights makes them count for more.")
    if template == "onnx" and not data.horizon:
        lines.append(
            "If the devices' data differs much, --template trees is likely to be more accurate."
        )
    return lines
