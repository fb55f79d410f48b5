"""The device's half of a kind of job: from a round's duty to a value that adds."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.protocol.device import Invite
from fedbus_core.screening import UNSCALED, Scales
from fedbus_core.secure.sums import Term
from fedbus_core.task import Task
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.round.update import Update


def writable_weights(brief: Brief, model: Buffer) -> Weights:
    """Views of a private copy of the model, for a trainer to change."""
    return brief.manifest.unpack(np.frombuffer(model, np.uint8).copy().data)


@dataclass(frozen=True, slots=True)
class DeviceInput:
    """What a device has when its work in a round begins."""

    invite: Invite
    brief: Brief
    model: Buffer
    task: Task

    def weights(self) -> Weights:
        return writable_weights(self.brief, self.model)


@dataclass(frozen=True, slots=True)
class Summands:
    """An answer to a secure round: the parts to mask, and all that may be said in the open."""

    terms: dict[str, Term]  # those with a bound come first
    visible: dict[str, Any]  # fields of the announcement
    scales: Scales = UNSCALED
    refused: str | None = None  # by the limits


class DeviceKind(Protocol):
    """One duty. It is called from `Work`, and may raise: only the kind of error is sent."""

    def run(self, input: DeviceInput) -> Update: ...

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        """What `run` returned, as parts that add under masks."""
