"""An update on the wire. Only trained tensors are compressed; statistics and counters stay exact.

none      the delta, as float32
others    zlib of: the exact numbers as float32, then
  float16   one float32 scale, and a float16 for each number
  int8      a float32 scale for each block of 256, and an int8 for each number
  topk      a bit for each number, and those whose bit is set as with int8
"""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.blob import Buffer
from fedbus_core.settings.compression import CompressionSettings
from fedbus_core.tensors.weights import Delta, Manifest, TensorKind

BLOCK = 256


class Malformed(Exception):
    """Bytes that are not what they should be for this model."""


def deflate(*parts: Any) -> bytes:
    # Quantised numbers repeat no long sequences, so zlib's search for them would be wasted.
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return b"".join(packer.compress(part) for part in parts) + packer.flush()


def inflate(data: Buffer, size: int) -> bytes:
    """Takes no more memory than `size`, whatever the data claims."""
    unpacker = zlib.decompressobj()
    try:
        content = unpacker.decompress(data, size + 1)
    except zlib.error as error:
        raise Malformed from error
    if len(content) != size or not unpacker.eof or unpacker.unused_data:
        raise Malformed
    return content


def in_blocks(values: NDArray[np.float32], block: int) -> NDArray[np.float32]:
    return np.pad(values, (0, -len(values) % block)).reshape(-1, block)


class UpdateCodec:
    """Turns a delta into the bytes that a device uploads, and back."""

    def __init__(self, manifest: Manifest, settings: CompressionSettings) -> None:
        self.name = settings.upload
        self._manifest = manifest
        trained = self._trained = sum(
            r.count for r in manifest.runs if r.kind == TensorKind.TRAINED
        )
        self._sent = math.ceil(trained * settings.topk_share) if self.name == "topk" else trained
        self._exact_size = 4 * (manifest.count - trained)
        self._mask_size = math.ceil(trained / 8) if self.name == "topk" else 0
        coded = 4 * math.ceil(self._sent / BLOCK) + self._sent
        self._size = self._exact_size + self._mask_size
        self._size += 4 + 2 * trained if self.name == "float16" else coded
        self.largest = 4 * manifest.count if self.name == "none" else self._size * 65 // 64 + 64

    def encode(self, delta: Delta, random: "np.random.Generator") -> Buffer:
        """For every codec but "none", whose update is the delta's own bytes."""
        exact, values = self._gather(delta, trained=False), self._gather(delta, trained=True)
        if self.name == "float16":
            scale = np.abs(values).max(initial=np.float32(1e-30))
            return deflate(exact, scale.astype("<f4").tobytes(), (values / scale).astype("<f2"))
        mask = np.zeros(len(values) if self.name == "topk" else 0, bool)
        if len(mask):
            mask[np.argpartition(np.abs(values), -self._sent)[-self._sent :]] = True
            values = values[mask]
        blocks = in_blocks(values, BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.float32(1e-37))
        # Stochastic rounding, so that the errors of many devices cancel.
        codes = np.floor(blocks / scales + random.random(blocks.shape, np.float32)).clip(-127, 127)
        codes = codes.astype(np.int8).ravel()[: len(values)]
        return deflate(exact, np.packbits(mask), scales.astype("<f4").ravel(), codes)

    def decode(self, data: Buffer) -> Delta:
        if self.name == "none":
            if len(data) != self.largest:
                raise Malformed
            return np.frombuffer(data, "<f4")
        content = memoryview(inflate(data, self._size))
        exact, rest = np.frombuffer(content[: self._exact_size], "<f4"), content[self._exact_size :]
        with np.errstate(all="ignore"):  # NaN and overflow show in the norms
            values = self._decode_values(rest)
        delta, taken = np.empty(self._manifest.count, "<f4"), {True: 0, False: 0}
        for run in self._manifest.runs:
            trained = run.kind == TensorKind.TRAINED
            source = (values if trained else exact)[taken[trained] :]
            delta[run.start : run.start + run.count] = source[: run.count]
            taken[trained] += run.count
        return delta

    def _decode_values(self, content: memoryview) -> Delta:
        if self.name == "float16":
            halves = np.frombuffer(content[4:], "<f2").astype(np.float32)
            halves *= np.frombuffer(content[:4], "<f4")
            return halves
        codes_at = len(content) - self._sent
        scales = np.frombuffer(content[self._mask_size : codes_at], "<f4")
        values = np.frombuffer(content[codes_at:], np.int8).astype(np.float32)
        values *= scales.repeat(BLOCK)[: self._sent]
        if self.name == "int8":
            return values
        bits = np.frombuffer(content[: self._mask_size], np.uint8)
        mask = np.unpackbits(bits, count=self._trained).view(bool)
        if np.count_nonzero(mask) != self._sent:
            raise Malformed
        spread = np.zeros(self._trained, np.float32)
        spread[mask] = values
        return spread

    def _gather(self, delta: Delta, *, trained: bool) -> Delta:
        runs = [run for run in self._manifest.runs if (run.kind == TensorKind.TRAINED) == trained]
        return np.concatenate([delta[:0], *(delta[r.start : r.start + r.count] for r in runs)])
