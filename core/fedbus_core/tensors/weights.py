"""Weights as one flat little-endian buffer, and deltas as one float32 vector."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import groupby
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.values import Count, Value

Weights = dict[str, NDArray[Any]]
Delta = NDArray[np.float32]
Dtype = Literal[
    "float16", "float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8"
]  # fmt: skip

BLOCK = 32_768  # numbers handled at a time, so that temporaries stay in the cache
# How frameworks name the statistics of batch normalisation.
STATISTIC_NAME = re.compile(
    r"""
      (running_(mean|var)|moving_(mean|variance))(:\d+)?$     # PyTorch and Keras
    | (^|\W)batch_stats\W                                     # Flax
    | (^|\W)(bn|batch_?norm)\w*\W(mean|var)(\Wvalue)?$        # Flax NNX
    | (^|\W)(mean|var)_ema\W                                  # Haiku
    """,
    re.VERBOSE | re.IGNORECASE,
)


class TensorKind(IntEnum):
    """How the devices' changes to a tensor are combined."""

    TRAINED = 0
    STATISTIC = 1  # averaged, never optimised: BatchNorm's running mean and variance
    COUNTER = 2  # integers and booleans: averaged and rounded


class Tensor(Value):
    """One entry of a manifest."""

    name: str
    shape: tuple[Count, ...]
    dtype: Dtype
    kind: TensorKind

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Run:
    """Neighbouring tensors of one dtype and kind, which numpy can treat as one."""

    dtype: np.dtype[Any]
    kind: TensorKind
    offset: int  # bytes into the buffer
    start: int  # numbers into the delta
    count: int
    tensors: tuple[Tensor, ...]

    def view(self, buffer: Buffer) -> NDArray[Any]:
        return np.frombuffer(buffer, self.dtype, self.count, self.offset)

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """Matching slices of this run's view and of a delta."""
        for at in range(0, self.count, BLOCK):
            end = min(at + BLOCK, self.count)
            yield slice(at, end), slice(self.start + at, self.start + end)


class Manifest(Value):
    """A model's tensors. Buffer and delta hold them widest dtype first, then by dtype and kind."""

    tensors: Annotated[tuple[Tensor, ...], Field(max_length=limits.TENSORS)]

    @classmethod
    def of(cls, weights: Weights, kinds: Mapping[str, TensorKind] | None = None) -> "Manifest":
        """Describe a user's weights. A kind that is not given follows from dtype and name."""
        if not 0 < len(weights) <= limits.TENSORS:
            raise FedbusError(f"The model has {len(weights)} tensors; 1 to {limits.TENSORS} fit.")
        if (size := sum(array.nbytes for array in weights.values())) > limits.MODEL_BYTES:
            raise FedbusError(f"The model has {size:,} bytes; the limit is {limits.MODEL_BYTES:,}.")
        return cls(tensors=tuple(_describe(n, a, (kinds or {}).get(n)) for n, a in weights.items()))

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        def order(tensor: Tensor) -> tuple[int, str, TensorKind]:
            return -np.dtype(tensor.dtype).itemsize, tensor.dtype, tensor.kind

        runs, offset, start = [], 0, 0
        for (_, name, kind), group in groupby(sorted(self.tensors, key=order), order):
            tensors, dtype = tuple(group), np.dtype(name).newbyteorder("<")
            count = sum(tensor.count for tensor in tensors)
            runs.append(Run(dtype, kind, offset, start, count, tensors))
            offset += count * dtype.itemsize
            start += count
        return tuple(runs)

    @cached_property
    def size(self) -> int:
        """Bytes in the buffer."""
        return sum(run.count * run.dtype.itemsize for run in self.runs)

    @cached_property
    def count(self) -> int:
        """Numbers in a delta."""
        return sum(run.count for run in self.runs)

    @cached_property
    def _places(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any], int, slice]]:
        """For each tensor in the user's order: shape, dtype, byte offset, and slice of a delta."""
        places = {}
        for run in self.runs:
            offset, start = run.offset, run.start
            for tensor in run.tensors:
                part = slice(start, start + tensor.count)
                places[tensor.name] = tensor.shape, run.dtype, offset, part
                offset += tensor.count * run.dtype.itemsize
                start = part.stop
        return {tensor.name: places[tensor.name] for tensor in self.tensors}

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The names that equal one of these patterns, or fit it."""
        names = (tensor.name for tensor in self.tensors)
        return [n for n in names if any(n == p or fnmatchcase(n, p) for p in patterns)]

    def unpack(self, buffer: Buffer) -> Weights:
        """Views into the buffer, writable if it is."""
        return {
            name: np.ndarray(shape, dtype, buffer, offset)
            for name, (shape, dtype, offset, _) in self._places.items()
        }

    def pack(self, weights: Weights) -> bytearray:
        buffer = bytearray(self.size)
        for name, view in self.unpack(buffer).items():
            view[...] = weights[name]
        return buffer

    def delta(self, weights: Mapping[str, Any], base: Buffer) -> Delta:
        """What a trainer returned, minus the buffer that it started from."""
        if weights.keys() != self._places.keys():
            odd = sorted(map(str, weights.keys() ^ self._places.keys()))
            raise DeviceError("wrong_names", f"Tensors are missing or unknown: {odd[:5]}.")
        delta = np.empty(self.count, "<f4")
        with np.errstate(all="ignore"):  # NaN and overflow show in the norms
            for name, (shape, dtype, offset, part) in self._places.items():
                new, old = np.asarray(weights[name]), np.ndarray(shape, dtype, base, offset)
                if new.shape != shape:
                    raise DeviceError("wrong_shape", f"{name} has shape {new.shape}, not {shape}.")
                exact = _exact_dtype(new.dtype, dtype)
                np.subtract(new, old, delta[part].reshape(shape), dtype=exact)
        return delta

    def trained_norm(self, buffer: Buffer) -> float:
        """The Euclidean norm of a model's trained tensors."""
        views = [(run, run.view(buffer)) for run in self.runs if run.kind == TensorKind.TRAINED]
        blocks = (view[here].astype(np.float64) for run, view in views for here, _ in run.blocks())
        return math.sqrt(sum(float(np.dot(block, block)) for block in blocks))

    def norms(self, delta: Delta) -> tuple[float, float, float]:
        """The Euclidean norm of each kind's part. NaN or infinite if any number is."""
        return self.norms_by_block(delta.__getitem__)

    def norms_by_block(self, read: Callable[[slice], Delta]) -> tuple[float, float, float]:
        """As `norms`. It reads each block of the delta once, in order."""
        squares = [0.0] * len(TensorKind)
        with np.errstate(all="ignore"):
            for run in self.runs:
                for _, part in run.blocks():
                    block = read(part)
                    squares[run.kind] += float(np.dot(block, block))
        return math.sqrt(squares[0]), math.sqrt(squares[1]), math.sqrt(squares[2])


@cache
def _exact_dtype(new: np.dtype[Any], old: np.dtype[Any]) -> np.dtype[Any]:
    """Wide enough that neither a boolean, a wrap-around nor float16 spoils a difference."""
    return np.result_type(new, old, np.float32 if old.kind == "f" else np.int64)


def write_npz(file: BinaryIO, weights: Weights, metadata: Mapping[str, str] | None = None) -> None:
    """As `numpy.savez`, which cannot take a tensor named "file". `metadata` is its comment."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps(metadata).encode() if metadata else b""
        for name, array in weights.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _describe(name: str, array: NDArray[Any], kind: TensorKind | None) -> Tensor:
    if array.dtype.name not in Dtype.__args__:  # type: ignore[attr-defined]
        raise FedbusError(f"Tensor {name!r} has dtype {array.dtype}; convert it to float32.")
    if not np.isfinite(array).all():
        raise FedbusError(f"Tensor {name!r} holds NaN or infinity; start from finite weights.")
    if array.dtype.kind != "f":
        kind = TensorKind.COUNTER
    elif kind is None:
        kind = TensorKind.STATISTIC if STATISTIC_NAME.search(name) else TensorKind.TRAINED
    return Tensor(name=name, shape=array.shape, dtype=array.dtype.name, kind=kind)
