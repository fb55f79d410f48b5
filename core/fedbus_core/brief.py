"""The brief: all that stays the same through a job. A device fetches it once."""

from typing import Self

import msgpack
from pydantic import model_validator

from fedbus_core.blob import Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import Plan
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest, TensorKind
from fedbus_core.values import Value


class Brief(Value):
    job: Job
    manifest: Manifest
    plan: Plan | None = None  # None where the job starts from bare weights

    @model_validator(mode="after")
    def _privacy_covers_all(self) -> Self:
        others = [
            tensor.name for tensor in self.manifest.tensors if tensor.kind != TensorKind.TRAINED
        ]
        if self.job.privacy and others:
            raise FedbusError(
                f"[privacy] cannot cover {others[0]!r}: statistics and counters take no noise. "
                "Use GroupNorm in place of BatchNorm, or leave such tensors out of the model."
            )
        return self

    def encode(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def decode(cls, data: Buffer) -> "Brief":
        try:
            return cls.model_validate(msgpack.unpackb(data))
        except ValueError as error:
            raise FedbusError(
                "This release cannot read the job. Install the Fedbus that submitted it."
            ) from error
