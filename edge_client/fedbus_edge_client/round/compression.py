"""A device's side of compression, with what it remembers from one round to the next."""

import numpy as np

from fedbus_core.blob import Buffer, digest
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import Invite
from fedbus_core.tensors import sketch
from fedbus_core.tensors.update_codec import Malformed, UpdateCodec
from fedbus_core.tensors.weights import Delta


class Compression:
    """Expands a downloaded sketch, and compresses an update."""

    def __init__(self) -> None:
        self._sketch: tuple[str, bytes] | None = None  # the last one, with its digest
        self._unsent: Delta | None = None  # what top-k has left out

    def holds(self, sketch: str) -> bool:
        return self._sketch is not None and self._sketch[0] == sketch

    def expand(self, invite: Invite, brief: Brief, data: Buffer) -> Buffer:
        precision, held = brief.job.compression.download, self._sketch
        if invite.sketch is None or precision == "none":
            return data
        if held is None or held[0] != invite.sketch.digest:
            base = held[1] if held and digest(data) != invite.sketch.packed.digest else None
            self._sketch = None
            try:
                drawn = sketch.unpack(brief.manifest, precision, data, base)
            except Malformed:
                drawn = b""
            if digest(drawn) != invite.sketch.digest:
                raise DeviceError("wrong_checksum", "The compressed model is not as announced.")
            held = self._sketch = invite.sketch.digest, drawn
        return sketch.expand(brief.manifest, precision, held[1])

    def compress(self, brief: Brief, delta: Delta, seed: int) -> tuple[Buffer, Delta]:
        """The update, and the delta that the server will read from it."""
        if brief.job.compression.upload == "none":
            return delta.data.cast("B"), delta
        codec = UpdateCodec(brief.manifest, brief.job.compression)
        if self._unsent is not None:
            delta += self._unsent
        update = codec.encode(delta, np.random.default_rng(seed))
        sent = codec.decode(update)
        self._unsent = delta - sent if codec.name == "topk" else None
        return update, sent

    def forget_unsent(self) -> None:
        """After a refusal: what top-k left out of that update would spoil the next ones."""
        self._unsent = None
