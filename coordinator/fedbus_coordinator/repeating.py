"""Starts the next run of a job with `repeat`, when its time has come."""

import math

from fedbus_core.consensus.record import Record, Voters
from fedbus_core.job_state import JobState, NewJob
from fedbus_core.repeat import seed_of_run
from fedbus_core.secure.terms import SecureJob

CLOCK_LEEWAY = 60.0  # seconds by which two leaders' clocks may differ


def due_job(record: Record, now: float) -> JobState | None:
    """A job whose next run is due. `now` is Unix time."""
    return next((job for job in record.jobs if _is_due(job, now)), None)


def with_next_run(record: Record, last: JobState, id: str, voters: Voters, now: float) -> Record:
    """The next record, with the run that follows `last`. Its id is also the run's."""
    child = record.child(id, voters).with_job(last.model_copy(update={"repeat": None}))
    return child.with_active(_next_run(last, child, id, now))


def _is_due(job: JobState, now: float) -> bool:
    """A wait of over one interval means that a clock was wrong, and is not sat out."""
    repeat = job.repeat
    if not (repeat and job.awaits_next_run):
        return False
    return not 0 < repeat.due - now <= repeat.seconds + CLOCK_LEEWAY


def _next_run(last: JobState, record: Record, id: str, now: float) -> JobState:
    repeat, secure = last.repeat, last.secure
    assert repeat
    # Runs keep their hour. Those that were missed meanwhile are not made up for.
    intervals = math.floor((now - repeat.due) / repeat.seconds) + 1
    due = repeat.due + intervals * repeat.seconds
    own = (r.weights for r in record.releases if r.brief == last.brief and not repeat.afresh)
    weights = next(own, last.initial)
    fields = {name: getattr(last, name) for name in NewJob.model_fields} | {
        "id": id,
        "seed": seed_of_run(last.seed, id),
        "weights": weights,
        "baseline": last.baseline_now if weights == last.weights else last.baseline,
        "secure": secure and SecureJob(holders=secure.holders, min_devices=secure.min_devices),
        "repeat": repeat.model_copy(update={"due": due}),
    }
    return JobState(**fields, initial=weights, serial=record.serial, run=(last.run or 0) + 1)
