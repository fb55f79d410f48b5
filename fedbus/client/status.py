"""A fleet's state, cut down to what an operator asks about."""

import time
from collections.abc import Sequence
from typing import Any

from fedbus.client.client import Client
from fedbus.client.history import newest_metrics
from fedbus_core.job_state import PERSONAL, SCORE, JobState
from fedbus_core.protocol.control import HEARTBEAT, OpenRound, State, Summary
from fedbus_core.protocol.reasons import Alert, Waiting

LEADER_SECONDS = 2 * HEARTBEAT

FleetStatus = dict[str, Any]


async def read_status(client: Client) -> FleetStatus:
    state = await client.look(LEADER_SECONDS)
    if state and state.servers:  # a new leader does not yet know which record is the newest
        await client.until(lambda: client.state and client.state.settled, HEARTBEAT)
    return status_of(client)


def status_of(client: Client, job: JobState | None = None) -> FleetStatus:
    """As it stands now, with no wait. It is about `job`, or else the one that is followed."""

    def about(state: State) -> FleetStatus:
        return describe_with(state, job) if job else describe(state, client.following)

    place = {
        "fleet": client.connection.fleet_name,
        "broker": str(client.connection.endpoint),
        "gone": [daemon._asdict() | {"cure": daemon.cure} for daemon in client.gone],
    }
    if state := client.state:
        return place | about(state)
    return place | {
        "phase": "unknown",
        "round": None,
        "leader": None,
        "devices_online": None,
        "servers": {},
        "primary": None,
        "coordinators": [],
        "job": None,
        "jobs": [],
        "secure": False,
        "key_holders": [],
        "digest": None,
        "final_round": None,
        "progress": None,
        "released": None,
        "held_back": None,
        "trees": None,
        "importances": None,
        "metrics": {},
        **confusions(None),
        **_reasons(client.waiting, ()),
        "last_known": client.last_known and about(client.last_known),
    }


def describe(state: State, wanted: str | None = None) -> FleetStatus:
    """With the details of the job of that id, or else of the latest."""
    record = state.committed
    job = (record.find(wanted) or record.latest()) if record else None
    jobs, releases = (record.jobs, record.releases) if record else ((), ())
    released = next((r for r in releases if job is None or r.model == job.model), None)
    opening = state.step.round if state.step and job and job.id == state.job else None
    return {
        "phase": job.phase if job else "idle",
        "round": job.round + (job.phase == "running") if job else 0,
        "leader": state.leader,
        "devices_online": state.devices_online,
        "servers": {id: view.model_dump() for id, view in state.servers.items()},
        "primary": state.step.primary if state.step else None,
        "coordinators": list(state.coordinators),
        "job": job and job.model_dump(include={"id", "name", "rounds", "committed"}) | _runs(job),
        "secure": bool(job and job.secure),
        "key_holders": [holder.name for holder in job.secure.holders] if job and job.secure else [],
        "digest": job and job.weights.digest,
        "final_round": job.final_round if job and job.over else None,
        "jobs": [
            _in_brief(state, own) for own in sorted(jobs, key=lambda j: j.serial) if own.goes_on
        ],
        "progress": opening
        and opening.model_dump(include={"requests", "updates", "wanted", "elapsed", "thresholds"})
        | {"stage": _stage(opening)},
        "released": released
        and {"job": released.job, "round": released.round, "digest": released.weights.digest},
        "held_back": job and job.held_back,
        "trees": job and job.trees,
        "importances": job and job.importances,
        "metrics": newest_metrics(job) if job else {},
        **confusions(job),
        **_reasons(state.reason_of(job.id if job else None), state.alerts),
    }


def describe_with(state: State, job: JobState) -> FleetStatus:
    """With the details of this job, even if it has left the record."""
    if (record := state.committed) and not record.find(job.id):
        state = state.model_copy(update={"committed": record.with_job(job)})
    return describe(state, job.id)


def _in_brief(state: State, job: JobState) -> dict[str, Any]:
    reason = state.reason_of(job.id)
    known = job.model_dump(include={"id", "name", "kind", "model", "phase", "rounds", "committed"})
    known |= {"secure": job.secure is not None, "waiting": reason.text if reason else None}
    return known | _runs(job)


def _runs(job: JobState) -> dict[str, Any]:
    """For a job with `repeat`: this run's number, and the Unix time of the next if there is one."""
    due = job.repeat.due if job.repeat and job.goes_on else None
    return {"run": job.run, "next_run": due} if job.run else {}


def gauges(status: FleetStatus, lines: Sequence[Summary]) -> dict[str, Any] | None:
    """The counter and the timer to show: the open round's, or else the last one's.

    A quick round is over before the leader reports any of its counts, and would always show zeros.
    """
    now, last = status["progress"], lines[-1] if lines else None
    if now and (now["requests"] or not last or abs(time.time() - last.time) > HEARTBEAT):
        return {"round": status["round"], **now}
    if last is None:
        return None
    fields = last.model_dump(include={"round", "requests", "updates", "thresholds"})
    return fields | {"elapsed": last.seconds}


def describe_job(job: JobState) -> dict[str, Any]:
    ended = Summary.model_validate_json(job.line).time if job.line else None
    known = job.model_dump(
        include={
            "id",
            "name",
            "kind",
            "phase",
            "rounds",
            "committed",
            "notice",
            "model",
            "held_back",
        }
    )
    derived = {"time": ended, "digest": job.weights.digest, "metrics": newest_metrics(job)}
    return known | derived | {"secure": job.secure is not None} | _runs(job)


def confusions(job: JobState | None) -> dict[str, Any]:
    """The final model's confusion matrices: on the devices' data, and on a server's test file."""
    fields = "confusion", "test_confusion"
    return job.model_dump(mode="json", include={*fields}) if job else dict.fromkeys(fields)


def _reasons(waiting: Waiting | None, alerts: Sequence[Alert]) -> dict[str, Any]:
    return {
        "waiting": waiting.text if waiting else None,
        "waiting_code": waiting.code if waiting else None,
        "warnings": [alert.text for alert in alerts],
        "warning_codes": [alert.code for alert in alerts],
    }


def _stage(opening: OpenRound) -> str:
    if opening.duty in (SCORE, PERSONAL):
        return "scoring"
    if opening.trigger is None:
        return "admitting"
    return "merging" if opening.trigger.now or opening.updates >= opening.requests else "collecting"
