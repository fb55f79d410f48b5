"""A release: a model that is handed to the devices' applications."""

from typing import NamedTuple

from pydantic import Field

from fedbus_core.blob import Blob
from fedbus_core.values import Count, Id, MetricValues, Value


class Edition(NamedTuple):
    """PendingCommand releases, so that a stale server never takes a device's model back."""

    lineage: Id
    era: Count
    serial: Count
    record: Id

    def follows(self, other: "Edition | None") -> bool:
        return other is None or self.lineage != other.lineage or self > other


class Release(Value):
    """One of a job's models, and the devices that it is for."""

    edition: Edition
    job: Id
    round: Count
    brief: Blob
    weights: Blob
    scores: MetricValues = Field(default_factory=dict)
    tags: tuple[Id, ...] = ()  # it is for devices with all of these
