"""Scores a model on data on this machine, as a fleet with that data would."""

import tempfile
from pathlib import Path

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.evaluation import Scores, evaluate, evaluation_job
from fedbus.job.file import job_and_folder, job_from
from fedbus.job.submission import prepare, with_model_classes
from fedbus.runner.job_from_data import complete_job, job_for
from fedbus.runner.partition.record import SplitRecord
from fedbus.runner.query import query_locally
from fedbus.runner.trainers import NEEDS_OWN_TRAINER
from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.usage import Meaning
from fedbus_core.settings.model import Loss
from fedbus_edge_client.exported_model import ExportedModel

LOSSES: dict[Meaning, Loss] = {
    "classes": "cross_entropy",
    "logits": "binary_cross_entropy",
    "shares": "binary_cross_entropy",
    "values": "mse",
}


def model_in(job_file: Path, data: Path) -> tuple[Brief, Buffer]:
    """The job file's model, with `features` and `classes` from the data if it leaves them out."""
    job, folder = job_and_folder(job_file)
    submission = prepare(
        complete_job(with_model_classes(job, folder), data), folder, to_train=False
    )
    return submission.brief, submission.weights


def evaluate_exported(
    path: Path,
    data: Path,
    connection: ConnectionOptions,
    *,
    embedded: bool = False,
    log_level: str | None = None,
) -> Scores:
    """Scores a trained model's file, whose metadata stands in for a job file."""
    model = ExportedModel(path)
    usage, table = model.usage, dict[str, object](file=path.name)
    if usage.meaning == "anomaly_score":
        table["autoencoder"] = True
    else:
        table |= {"loss": LOSSES[usage.meaning], "output": usage.output}
    job = job_from({"rounds": 1, "model": table, "data": usage.data}, source=str(path))
    with tempfile.TemporaryDirectory(prefix="fedbus-") as scratch:
        # Another split of the file would hold out windows that the run's devices trained on.
        if (record := SplitRecord.of(model)) and data.is_file():
            job = job_for(job, data)
            if record.repeat(data, job.data, Path(scratch)):
                data = Path(scratch)
            elif job.data.window:
                raise FedbusError(
                    f"`fedbus run` divided one file among devices to train {path}, and {data} is "
                    "not that file as it was then, so its held-out part may have been trained on. "
                    "Name that file, or a folder of new data."
                )
        ready = prepare(job, path.parent, to_train=False)
        return evaluate_locally(
            ready.brief, ready.weights, data, connection, embedded=embedded, log_level=log_level
        )


def evaluate_locally(
    brief: Brief,
    weights: Buffer,
    data: Path,
    connection: ConnectionOptions,
    *,
    trainer: str | None = None,
    embedded: bool = False,
    log_level: str | None = None,
) -> Scores:
    """`data` has an entry for each device, or is a file to split as `fedbus run` does."""
    if not (brief.plan or trainer):
        raise FedbusError(NEEDS_OWN_TRAINER)
    brief = brief.model_copy(update={"job": job_for(brief.job, data)})

    async def ask(client: Client, devices: int) -> Scores:
        return await evaluate(client, brief, weights, fleet_size=devices)

    job = evaluation_job(brief.job)
    return query_locally(
        ask, job, data, connection, trainer=trainer, embedded=embedded, log_level=log_level
    )
