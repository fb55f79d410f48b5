"""What an operator's command makes of the committed record."""

from collections.abc import Collection

from fedbus_core.consensus.record import Record
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.operator import Command
from fedbus_core.release import Release


def carry_out(command: Command, record: Record | None, id: str, voters: tuple[str, ...]) -> Record:
    """The record to propose. A refusal is a `FedbusError`."""
    job = record.job if record else None
    changes: dict[str, object]
    if command.verb == "submit" and command.submission:
        if job and not job.over:
            raise FedbusError(
                f"The job {job.name!r} is {job.phase} in this fleet, and one runs at a time. "
                "Wait for it, or end it with `fedbus stop`."
            )
        changes = {"job": command.submission}
    elif command.verb == "revoke":
        changes = {"revoked": command.revoked}
    elif record is None or job is None:
        raise FedbusError("This fleet has no job. Start one with `fedbus submit JOB.toml`.")
    elif command.verb == "release" and command.choice:
        origin = {"job": job.id, "brief": job.brief, "tags": job.settings.tags}
        content = origin | dict(command.choice) | {"edition": record.next_edition(id)}
        changes = {"released": Release.model_validate(content)}
    elif command.verb == "extend":
        changes = {"job": _extended(job, command.rounds)}
    else:
        changes = {"job": job.model_copy(update=_steer(command, job))}
    if record is None:
        first = Record(id=id, lineages=(id,), voters=voters, command=command.id)
        return first.model_copy(update=changes)
    return record.child(id, voters, command=command.id, **changes)


def _extended(job: JobState, rounds: int) -> JobState:
    total = (job.committed if job.over else job.rounds) + rounds
    if not rounds or total >= 2**31:
        raise FedbusError(f"A job cannot get {rounds} more rounds.")
    if job.budget:
        raise FedbusError(
            "This job's privacy budget is shared out over its rounds. Submit a new job from its "
            "model, which spends a new budget."
        )
    changes: dict[str, object] = {
        "rounds": total,
        "phase": "paused" if job.phase == "paused" else "running",
        "best": job.best and job.best.model_copy(update={"unbeaten": 0}),
        "resumes": "running",
        "past_target": job.past_target or bool(job.notice and job.best),
        "notice": None,
        "scores": {},
    }
    return job.model_copy(update=changes)


def _steer(command: Command, job: JobState) -> dict[str, object]:
    if job.over:
        raise FedbusError(f"The job {job.name!r} is {job.phase}. Submit a new one.")
    match command.verb:
        case "pause":
            return {"phase": "paused", "resumes": job.phase} if job.active else {}
        case "stop":
            return {"phase": "stopped"}
        case "resume" if job.phase == "paused":
            return {"phase": job.resumes}
        case "resume":  # a job that waits for devices goes on with those that are there
            forgotten = {"connected": 0, "most_wanted": 0}
            return {"measures": job.measures and job.measures.model_copy(update=forgotten)}
    raise FedbusError(f"The command {command.verb!r} lacks its content.")


def recovered(
    command: Command,
    intact: Collection[Record],
    known: Collection[Record],
    id: str,
    voters: tuple[str, ...],
) -> Record:
    """The newest record that a live server holds whole, declared the start of a new era."""
    everything = [*intact, *known]
    best = max(intact, key=lambda record: record.position, default=None)
    lineages = [
        name for record in ([best] if best else []) + everything for name in record.lineages
    ]
    return Record(
        id=id,
        lineages=tuple(dict.fromkeys(lineages or [id])),
        era=(max((record.era[0] for record in everything), default=0) + 1, id),
        serial=max((record.serial for record in everything), default=0) + 1,
        voters=voters,
        command=command.id,
        job=best.job if best else None,
        released=best.released if best else None,
        revoked=best.revoked if best else None,
    )
