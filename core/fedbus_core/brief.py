"""The brief: all that stays the same through a job. A device fetches it once."""

import msgpack

from fedbus_core.blob import Buffer
from fedbus_core.job import Job
from fedbus_core.plan import Plan
from fedbus_core.values import Value
from fedbus_core.weights import Manifest


class Brief(Value):
    job: Job
    manifest: Manifest
    plan: Plan | None = None  # None where the job starts from bare weights

    def encode(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def decode(cls, data: Buffer) -> "Brief":
        return cls.model_validate(msgpack.unpackb(data))
