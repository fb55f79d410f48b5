"""Scores a model on the fleet's held-out data, and reads what any job's scoring has kept."""

from typing import TYPE_CHECKING, Any

from fedbus.client.client import Client
from fedbus.client.jobs import find_job
from fedbus.client.models import fetch_brief, fetch_model
from fedbus.client.outcome import explained
from fedbus.client.queries import PATIENCE_SECONDS, run_query
from fedbus.client.status import confusions
from fedbus_core.blob import Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import SCORE, JobState
from fedbus_core.metrics.breakdown import SECTION, Breakdown
from fedbus_core.settings.job import Job
from fedbus_core.settings.release import ReleaseSettings
from fedbus_core.settings.round import RoundSettings

if TYPE_CHECKING:
    from fedbus_core.brief import Brief  # which loads numpy

Scores = dict[str, Any]  # what `fedbus evaluate --json` prints


async def evaluate(
    client: Client,
    brief: "Brief",
    weights: Buffer,
    *,
    fleet_size: int | None = None,
    patience: float = PATIENCE_SECONDS,
) -> Scores:
    """Has every device that the brief's job is for score these weights. Raises if none does."""
    query = brief.model_copy(update={"job": evaluation_job(brief.job)})
    job = await run_query(client, SCORE, query, weights, fleet_size=fleet_size, patience=patience)
    scores = await read_scores(client, job)
    if not scores["scored"]:
        raise FedbusError(_why_not_scored(scores))
    return scores


async def model_of(client: Client, wanted: str | None) -> tuple["Brief", Buffer]:
    """The newest model of the fleet's job with that id or name, to give to `evaluate`."""
    from fedbus_core.brief import Brief

    job = await find_job(client, wanted)
    brief = Brief.decode(await fetch_brief(client, job))
    # The fleet may be smaller now than the one that the job began with.
    round = brief.job.round.model_copy(update={"min_devices": 1})
    brief = brief.model_copy(update={"job": brief.job.model_copy(update={"round": round})})
    return brief, (await fetch_model(client, job, None))[1]


def evaluation_job(job: Job) -> Job:
    """Only what says how the model is scored, and on which devices."""
    if job.privacy:
        raise FedbusError(
            "Under [privacy] devices publish no metrics, since those take no noise. To have them "
            "do so all the same, evaluate a job file without that table."
        )
    round = job.round
    least = round.min_devices if "min_devices" in round.model_fields_set else 1
    return Job(
        name=f"evaluate {job.name}"[:100],  # so that `--job NAME` still finds the job itself
        rounds=1,
        seed=job.seed,
        model=job.model,
        data=job.data,
        train=job.train,
        trees=job.trees,
        round=RoundSettings(tags=round.tags, seconds=round.seconds, min_devices=least),
        release=ReleaseSettings(when="never"),
        secure=job.secure,
    )


async def read_scores(client: Client, job: JobState) -> Scores:
    """Of a job's last scoring. A secure one has no `devices`, `worst`, `tags` or `sites`."""
    breakdown = await read_breakdown(client, job)
    parts = breakdown._asdict() if breakdown else {}
    about = {"job": job.id, "name": job.name, "secure": bool(job.secure), "metrics": job.scores}
    known = {key: part for key, part in parts.items() if part is not None or key == "spread"}
    return about | confusions(job) | known | {"warnings": job.notices}


async def read_breakdown(client: Client, job: JobState) -> Breakdown | None:
    """None if the job has kept none: it has not finished, or is private."""
    if job.phase != "finished" or SECTION not in job.sections:
        return None
    if (data := await client.view(job.sections[SECTION])) is None:
        raise FedbusError(
            f"No server that is online holds the scores of {job.name!r}. See `fedbus status`."
        )
    return Breakdown.decode(data)


def _why_not_scored(scores: Scores) -> str:
    if refused := scores["refused"]:
        return (
            f"The model is not scored, since devices failed: {explained(refused, scores['faults'])}"
        )
    return " ".join(scores["warnings"]) or (
        "No device has scored the model. A trainer of your own needs a function `evaluate` "
        "beside it, and a slow device needs more [round] seconds."
    )
