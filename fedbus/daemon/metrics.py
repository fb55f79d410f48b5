"""Prometheus metrics, read off the roles at each scrape, so that rounds pay nothing for them.

The roles run on another thread: each attribute is read once, and each table is copied in one call.
No label names a device. The fleet's metrics come from the leader alone, so they need no merging.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import get_args

from fedbus.client.history import newest_metrics
from fedbus.daemon.exporter import Reading
from fedbus_coordinator.coordinator import Coordinator
from fedbus_coordinator.leader import Leader
from fedbus_coordinator.round.round import Round
from fedbus_core.job_state import JobState, Phase
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import Summary
from fedbus_core.release import Releases, releases_for
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.server import Server


def readings(roles: Sequence[Role]) -> Iterator[Reading]:
    yield "broker_connected", "1 while connected to the broker.", roles[0].connected
    dropped = sum(sum(list(role.dropped.values())) for role in roles)
    yield "dropped_messages_total", "Messages that were not of the protocol.", dropped
    for role in roles:
        if isinstance(role, Server):
            yield from _server(role)
        elif isinstance(role, Coordinator):
            leader = role.leader
            yield "leader", "1 on the coordinator that leads.", leader is not None
            if leader:
                yield from _fleet(role, leader)


def _server(server: Server) -> Iterator[Reading]:
    roster, job, round = server.roster, server.replica.job, server.round
    yield "server_trouble", "1 while it cannot use its state folder.", bool(server.replica.trouble)
    yield "server_devices_online", "Devices online on its broker.", len(roster.online)
    yield "server_devices_known", "Those and the ones that have left.", len(roster.devices)
    yield "server_round", "The last round in its checkpoint.", job.round if job else 0
    admitted = round.participants.requests if round else 0
    yield "server_requests", "Requests that it has received in the open round.", admitted
    record = server.replica.committed
    yield from device_readings(roster, record.releases if record else ())


def device_readings(roster: Roster, releases: Releases) -> Iterator[Reading]:
    """For speed, devices that are alike are grouped, and one of each group is examined."""
    online, trials = roster.online.copy(), [release for release in releases if release.share < 1]
    kinds = defaultdict[Hashable, list[str]](list)
    for id, device in online.items():
        shares = tuple([trial.is_in_share(id) for trial in trials]) if trials else ()
        kind = device.tags, device.features, device.error, device.fault, shares
        kinds[kind, *device.holds.items()].append(id)

    failing, meant = 0, dict.fromkeys((release.model for release in releases), 0)
    holding = meant.copy()
    for ids in kinds.values():
        device = online[ids[0]]
        failing += len(ids) * (roster.error(device) is not None)
        for release in releases_for(releases, ids[0], device.tags, device.features):
            held = device.holds.get(release.model)
            meant[release.model] += len(ids)
            if held and held.origin == release.holding.origin:
                holding[release.model] += len(ids)
    yield "server_devices_failing", "Online devices with an error.", failing
    yield "server_release_devices", "Online devices that a release is for.", ("model", meant)
    yield "server_release_installed", "Those that hold it.", ("model", holding)


def _fleet(coordinator: Coordinator, leader: Leader) -> Iterator[Reading]:
    record, members = leader.committed, coordinator.members
    job = record.latest() if record else None
    standby = set(members.coordinators) - {coordinator.me.id}
    yield "servers", "Servers that the leader hears.", len(members.servers)
    yield "coordinators", "Coordinators, the leader among them.", len(standby) + 1
    yield "devices_online", "Devices online at all sites.", leader.schedule.online
    phases = {name: name == (job.phase if job else "idle") for name in ("idle", *get_args(Phase))}
    yield "job_phase", "1 for the job's present phase.", ("phase", phases)
    waiting = leader.other_reasons.get(job.id if job else "") or leader.waiting
    stuck = bool(job and job.active and waiting and not waiting.routine)
    yield "job_waiting", "1 while the job waits for something that `fedbus status` names.", stuck
    # Of a model's jobs, the newest counts.
    jobs = sorted(record.jobs if record else (), key=lambda job: job.serial)
    held_back = {job.model: job.held_back is not None for job in jobs if not job.is_query}
    yield "model_held_back", "1 if its last job's model was held back.", ("model", held_back)
    if round := leader.round:
        yield from _open_round(round, coordinator.now)
    if job:
        yield from _job(job)


def _open_round(round: Round, now: float) -> Iterator[Reading]:
    counter, timer = round.counter, round.timer
    yield "round_requests", "The counter: requests in the open round.", counter.requests
    yield "round_updates", "Updates accepted in the open round.", counter.updates
    yield "round_first_threshold", "Requests at which the first trigger goes out.", round.threshold
    yield "round_timer_seconds", "The timer: since the round's first request.", timer.elapsed(now)
    yield "round_second_threshold_seconds", "When the timer runs out.", timer.seconds


def _job(job: JobState) -> Iterator[Reading]:
    yield "job_rounds", "Rounds that the job is to commit.", job.rounds
    yield "job_rounds_committed", "Rounds committed.", job.committed
    yield "job_rounds_skipped", "Rounds skipped.", job.round - job.committed
    yield "job_rounds_skipped_in_a_row", "Rounds skipped since the last commit.", job.skips
    yield "model_metric", "The model's newest scores.", ("name", newest_metrics(job))
    if not job.line:
        return
    line = Summary.model_validate_json(job.line)
    yield "last_round_seconds", "How long the last round took.", line.seconds
    yield "last_round_end_timestamp_seconds", "When it ended.", line.time
    yield "last_round_updates", "Updates that counted in it.", line.updates
    yield "last_round_refused", "Updates refused in it.", ("reason", line.refused)
    traffic = {"up": line.bytes_up, "down": line.bytes_down}
    yield "last_round_bytes", "Bytes from and to devices in it.", ("direction", traffic)
    if line.epsilon is not None:
        yield "privacy_epsilon", "The most privacy that any device has spent.", line.epsilon
