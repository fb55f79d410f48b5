"""Weights and models as files: .npz, .safetensors and .onnx. Nothing here reads a pickle."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from fedbus.atomic_file import atomic_write, make_folder, open_folder
from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.tensors.weights import Weights, write_npz

HEADER_BYTES = 256 * limits.TENSORS  # what a file may hold beside its numbers


def read_weights(path: Path) -> Weights:
    ending = path.suffix.lower()
    if ending not in (".npz", ".safetensors"):
        raise FedbusError(
            f"{path.name} is not a model file that Fedbus reads. Give an .onnx file "
            "(fedbus.export_torch writes one), or weights as .npz or .safetensors."
        )
    try:
        _check_size(path, path.stat().st_size)
        return _read_npz(path) if ending == ".npz" else safetensors.numpy.load_file(path)
    except OSError as error:
        raise FedbusError(f"Cannot read the model {path}: {error.strerror or error}.") from error
    except FedbusError:
        raise
    except Exception as error:  # zip, zlib, numpy and safetensors each have their own
        raise FedbusError(
            f"{path} is not a valid {ending} file of plain arrays ({error}). Save it again, with "
            "one numeric array, such as float32, under each name."
        ) from error


def write_model(
    path: Path,
    brief: Brief,
    weights_buffer: Buffer,
    scores: Mapping[str, float],
    metadata: dict[str, str] | None = None,
) -> None:
    """Writes the form that the path's ending names. A reader sees the old file or the new."""
    ending, plan = path.suffix.lower(), brief.plan
    if ending not in (".onnx", ".npz", ".safetensors"):
        raise FedbusError(f"Cannot write {path.name}. End it in .onnx, .npz or .safetensors.")
    if ending == ".onnx" and plan is None:
        raise FedbusError(
            "This job started from bare weights, so it has no ONNX graph. "
            "Export it as .npz or .safetensors."
        )
    if ending != ".onnx" and brief.job.trees:
        raise FedbusError("Trees have no tensors of weights. Export them as .onnx.")
    everything = brief.frozen_weights() | brief.manifest.unpack(weights_buffer)
    if ending == ".safetensors" and "__metadata__" in everything:
        raise FedbusError("A .safetensors file cannot hold a tensor '__metadata__'. Use .npz.")
    with replacing(path) as file:
        if ending == ".onnx":
            file.write(brief.onnx_file(weights_buffer, scores, metadata))
        elif ending == ".safetensors":
            file.write(safetensors.numpy.save(everything, metadata))
        else:
            write_npz(file, everything, metadata)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`atomic_write` for a file that the user asked for: makes its folder, and explains errors."""
    path = path.expanduser()
    try:
        make_folder(path.parent)
        with open_folder(path.parent) as folder, atomic_write(folder, path.name, 0o666) as file:
            yield file
    except OSError as error:
        raise FedbusError(f"Cannot write {path}: {error.strerror}.") from error


def _check_size(path: Path, size: int) -> None:
    if size > limits.MODEL_BYTES + HEADER_BYTES:
        raise FedbusError(f"{path} holds {size:,} bytes; the limit is {limits.MODEL_BYTES:,}.")


def _read_npz(path: Path) -> Weights:
    weights = {}
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
        if (count := len(archive.infolist())) > limits.TENSORS:
            raise FedbusError(f"{path} holds {count:,} tensors; the limit is {limits.TENSORS:,}.")
        for member in archive.infolist():
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            weights[member.filename.removesuffix(".npy")] = array
    return weights
