"""Training a network: the device scores the model, trains it, and describes its update."""

import math
from numbers import Integral

from fedbus_core.blob import Blob
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import Announcement
from fedbus_core.task import BY_EXAMPLES, Result, Trainer
from fedbus_edge_client.kinds.evaluation import Evaluation
from fedbus_edge_client.kinds.kind import DeviceInput, Update
from fedbus_edge_client.round.compression import Compression


class Training:
    """The device's half of a round of training."""

    def __init__(self, trainer: Trainer, evaluation: Evaluation, compression: Compression) -> None:
        self._trainer, self._evaluation, self._compression = trainer, evaluation, compression

    def run(self, input: DeviceInput) -> Update:
        invite, brief, weights = input.invite, input.brief, input.weights()
        private, manifest = brief.job.privacy is not None, brief.manifest
        scores = self._evaluation.score(input, weights)
        result = self._trainer.train(brief, weights, input.task)
        self._evaluation.note_examples(examples := _examples(result))
        delta = manifest.delta(result.weights, input.model)
        norms = manifest.norms(delta)
        if not all(map(math.isfinite, norms)):
            raise DeviceError(
                "not_finite",
                "Training gave NaN or infinity. Lower the learning rate, or check the data.",
            )
        for name, value in () if private else result.metrics.items():
            scores[f"train_{name}" if name in scores else name] = value, BY_EXAMPLES
        data, sent = self._compression.compress(invite.job, brief, delta, input.task.seed)
        announcement = Announcement(
            job=invite.job,
            round=invite.round,
            update=Blob.of(data),
            examples=min(examples, 1) if private else examples,
            norms=norms if sent is delta else manifest.norms(sent),
            scores=self._evaluation.checked(scores),
        )
        return Update(announcement, data)


def _examples(result: Result) -> int:
    examples: object = result.examples
    whole = isinstance(examples, Integral) or (
        isinstance(examples, float) and examples.is_integer()
    )
    if not whole or result.examples < 0:
        raise DeviceError("wrong_result", f"`examples` is {examples!r}, not a count.")
    return min(int(result.examples), 2**62)
