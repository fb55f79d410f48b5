"""A model on its way to devices under `[compression] download`.

A sketch is the model with its trained tensors rounded. Each run of the manifest is, in order:

    statistics, counters   as they are
    float16                the high byte of each number, then the low bytes
    int8                   an exponent for each block of 128, then the numbers times 2**-exponent

Rounding to the nearest step of a power of two changes few bytes from one round to the next. What
travels is zlib of the sketch, or of its bytes minus those of a sketch that the device holds.
"""

import math
from typing import Literal

import numpy as np

from fedbus_core.blob import Buffer
from fedbus_core.tensors.update_codec import deflate, in_blocks, inflate
from fedbus_core.tensors.weights import Manifest, Run, TensorKind

Precision = Literal["float16", "int8"]
BLOCK = 128
LARGEST_HALF = 65504


def draw(manifest: Manifest, precision: Precision, weights: Buffer) -> bytes:
    parts = []
    for run in manifest.runs:
        values = run.view(weights)
        if run.kind != TensorKind.TRAINED:
            parts.append(values.tobytes())
        elif precision == "float16":
            halves = values.clip(-LARGEST_HALF, LARGEST_HALF).astype(">f2")
            parts.append(halves.view(np.uint8).reshape(-1, 2).T.tobytes())
        else:
            blocks = in_blocks(values.astype(np.float32, copy=False), BLOCK)
            exponents = np.frexp(np.abs(blocks).max(axis=1, keepdims=True) / 127)[1].clip(-126, 120)
            codes = np.rint(np.ldexp(blocks, -exponents)).clip(-127, 127).astype(np.int8)
            parts += exponents.astype(np.int8).tobytes(), codes.ravel()[: run.count].tobytes()
    return b"".join(parts)


def expand(manifest: Manifest, precision: Precision, sketch: bytes) -> bytearray:
    weights, at = bytearray(manifest.size), 0
    for run in manifest.runs:
        part = memoryview(sketch)[at : at + _size(run, precision)]
        at += len(part)
        if run.kind != TensorKind.TRAINED:
            values = np.frombuffer(part, run.dtype)
        elif precision == "float16":
            values = np.frombuffer(part, np.uint8).reshape(2, -1).T.copy().view(">f2").ravel()
        else:
            exponents, codes = np.split(np.frombuffer(part, np.int8), [len(part) - run.count])
            values = np.ldexp(codes.astype(np.float32), exponents.repeat(BLOCK)[: run.count])
        run.view(weights)[:] = values
    return weights


def pack(sketch: bytes, base: bytes | None) -> bytes:
    if base is None:
        return deflate(sketch)
    return deflate(np.frombuffer(sketch, np.uint8) - np.frombuffer(base, np.uint8))


def unpack(manifest: Manifest, precision: Precision, data: Buffer, base: bytes | None) -> bytes:
    content = inflate(data, sum(_size(run, precision) for run in manifest.runs))
    if base is None:
        return content
    return (np.frombuffer(content, np.uint8) + np.frombuffer(base, np.uint8)).tobytes()


def _size(run: Run, precision: Precision) -> int:
    if run.kind != TensorKind.TRAINED:
        return run.count * run.dtype.itemsize
    return 2 * run.count if precision == "float16" else math.ceil(run.count / BLOCK) + run.count
