"""What the demo's watches would reach without one another."""

from pathlib import Path

from fedbus.job.file import read_job
from fedbus.job.submission import prepare
from fedbus_edge_client.data.formats.listing import Listing
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.training.onnx_steps import plan_of, score_examples, train_examples


def alone_accuracy(job_file: Path, data_folder: Path) -> float:
    """The mean accuracy of the watches' own models.

    Each watch starts from the job's model and trains on its own data with the job's settings, for
    as many epochs as it does in all rounds together. Its model is then scored as the fleet's is:
    on the held-out data of all watches, its own included.
    """
    job = read_job(job_file)
    submission = prepare(job, job_file.parent)
    brief, spec = submission.brief, plan_of(submission.brief).example
    settings = job.train.model_copy(update={"epochs": job.train.epochs * job.rounds})
    held_out = DataSource(data_folder, job.data, spec).load().held_out
    accuracies = []
    for watch in Listing.of(data_folder).paths:
        weights = brief.manifest.unpack(bytearray(submission.weights))
        own = DataSource(watch, job.data, spec).load().train
        train_examples(brief, weights, own, settings, job.seed)
        accuracies.append(score_examples(brief, weights, held_out).scores["accuracy"][0])
    return sum(accuracies) / len(accuracies)
