"""What an operator's command makes of the committed record."""

from collections.abc import Collection

from fedbus_core.errors import FedbusError
from fedbus_core.messages.operator import Command
from fedbus_core.record import JobState, Phase, Record, Release


def carry_out(command: Command, record: Record | None, id: str, voters: tuple[str, ...]) -> Record:
    """The record to propose. A refusal is a `FedbusError`."""
    job = record.job if record else None
    if command.verb == "submit" and command.submission:
        if job and not job.over:
            raise FedbusError(
                f"The job {job.name!r} is {job.phase} in this fleet, and one runs at a time. "
                "Wait for it, or end it with `fedbus stop`."
            )
        if record is None:
            submitted = command.submission
            return Record(id=id, lineages=(id,), voters=voters, command=command.id, job=submitted)
        return record.child(id, voters, command=command.id, job=command.submission)
    if record is None or job is None:
        raise FedbusError("This fleet has no job. Start one with `fedbus submit JOB.toml`.")
    if command.verb == "release" and command.choice:
        release = Release(
            edition=record.next_edition, job=job.id, brief=job.brief, **dict(command.choice)
        )
        return record.child(id, voters, command=command.id, released=release)
    changed = job.model_copy(update={"phase": _next_phase(command, job)})
    return record.child(id, voters, command=command.id, job=changed)


def _next_phase(command: Command, job: JobState) -> Phase:
    if job.over:
        raise FedbusError(f"The job {job.name!r} is {job.phase}. Submit a new one.")
    match command.verb:
        case "pause":
            return "paused"
        case "stop":
            return "stopped"
        case "resume":
            return "running" if job.committed < job.rounds else "scoring"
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
    )
