"""A fleet's state, cut down to what an operator asks about."""

from typing import Any

from fedbus.client.client import LEADER, Client
from fedbus.client.history import newest_metrics
from fedbus_core.messages.control import HEARTBEAT, State

LEADER_SECONDS = 2 * HEARTBEAT

Status = dict[str, Any]


async def read_status(client: Client) -> Status:
    state = await client.look(LEADER_SECONDS)
    if state and state.servers:  # a new leader does not yet know which record is the newest
        await client.until(lambda: client.state and client.state.settled, HEARTBEAT)
    place = {"fleet": client.link.fleet_name, "broker": str(client.link.endpoint)}
    if state := client.state:
        return place | describe(state)
    return place | {
        "phase": "unknown",
        "round": None,
        "leader": None,
        "devices_online": None,
        "servers": {},
        "coordinators": [],
        "job": None,
        "digest": None,
        "progress": None,
        "released": None,
        "metrics": {},
        "waiting": LEADER,
        "warnings": [],
        "last_known": client.last_known and describe(client.last_known),
    }


def describe(state: State) -> Status:
    record = state.committed
    job, released = (record.job, record.released) if record else (None, None)
    opening = state.step.round if state.step else None
    return {
        "phase": state.phase,
        "round": state.round,
        "leader": state.leader,
        "devices_online": state.devices_online,
        "servers": {id: view.model_dump() for id, view in state.servers.items()},
        "coordinators": list(state.coordinators),
        "job": job and job.model_dump(include={"id", "name", "rounds", "committed"}),
        "digest": state.digest,
        "progress": opening
        and opening.model_dump(include={"requests", "updates", "elapsed", "thresholds"}),
        "released": released
        and {"job": released.job, "round": released.round, "digest": released.weights.digest},
        "metrics": newest_metrics(job) if job else {},
        "waiting": state.waiting,
        "warnings": list(state.warnings),
    }
