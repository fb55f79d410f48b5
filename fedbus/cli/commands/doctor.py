"""`fedbus doctor`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from fedbus.cli.commands.daemons import Id, State, limit_threads
from fedbus.cli.options import Json, option
from fedbus.cli.render.output import Output
from fedbus.cli.sensor_options import SensorOptions

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus_broker.security.acl import FleetMember


def doctor(
    connection: "ConnectionOptions",
    sensors: SensorOptions,
    id: Id = None,
    state: State = None,
    data: Annotated[Path | None, option("--data", "PATH", "A device's data, to read.")] = None,
    job_file: Annotated[
        Path | None, option("--job", "JOB.toml", "Read the data as this job would.")
    ] = None,
    listen: Annotated[
        float,
        option(
            "--listen", "SECONDS", "How long to listen to --record's topics.", min=0.1, max=86400
        ),
    ] = 5,
    json: Json = False,
) -> None:
    """Check the way to the broker, its rules and limits, and a device's data and sensors.

    Give it the options of the daemon that has trouble, and stop that daemon first.
    """
    limit_threads(1)
    import asyncio

    from fedbus.doctor.broker import Examination
    from fedbus.doctor.data import examine_data
    from fedbus.doctor.enrolment import examine_enrolment
    from fedbus.doctor.finding import Finding
    from fedbus.job.file import read_job

    output, verdicts = Output(json), set[str]()
    settings = read_job(job_file).data if job_file else None

    def report(finding: Finding) -> None:
        verdicts.add(finding.verdict)
        output.result(finding._asdict(), f"{finding.verdict:8} {finding.check:13} {finding.text}")

    async def examine(connection: "ConnectionOptions", member: "FleetMember | None") -> None:
        for address in connection.endpoint.addresses:
            async for finding in Examination(connection, address, member).findings():
                report(finding)
        if member and member.role == "enrolment" and connection.kit:
            report(await examine_enrolment(connection, member.id))

    def examine_sensors() -> list[Finding]:
        from fedbus.daemon.identity import default_state
        from fedbus.doctor.sensors import SensorExamination, released_jobs

        own_id = connection.kit.id if connection.kit and connection.kit.role == "device" else id
        folder = state or default_state("agent", connection, own_id)
        jobs = {"The job": settings} if settings else released_jobs(folder.expanduser())
        broker, filters = sensors.broker(connection), sensors.filters(connection)
        examination = SensorExamination(broker, filters, data and data.expanduser())
        return asyncio.run(examination.findings(listen, jobs))

    for finding in examine_sensors() if sensors.record else ():
        report(finding)
    with ExitStack() as stack:
        asyncio.run(examine(*_credentials(stack, connection, id, state)))
    if data:
        report(examine_data(data.expanduser(), settings))
    if "fault" in verdicts:
        raise typer.Exit(2)


def _credentials(
    stack: ExitStack, connection: "ConnectionOptions", id: str | None, state: Path | None
) -> tuple["ConnectionOptions", "FleetMember | None"]:
    """The credentials that the daemon or command would use, and whose they are."""
    from fedbus.daemon.identity import default_state, identity
    from fedbus_broker.security.acl import FleetMember, MemberRole

    if (kit := connection.kit) is None:
        user = connection.endpoint.login(connection.endpoint.addresses[0])[0]
        name, _, role = (user or "").partition("@")
        kinds: list[MemberRole] = [
            kind for kind in get_args(MemberRole) if kind == (role or "device")
        ]
        return connection, FleetMember(kinds[0], id or name) if kinds and (id or name) else None
    if kit.role in ("operator", "viewer"):
        seat = connection.seat()
        stack.callback(seat.leave)
        return seat.connection, FleetMember(kit.role, seat.id)
    enrols = kit.role == "enrolment"
    daemon = "agent" if enrols or kit.role == "device" else kit.role
    folder = state or default_state(daemon, connection, id if enrols else kit.id)
    if folder.expanduser().exists():
        me = stack.enter_context(identity(daemon, connection, id, folder))
        if me.credentials and me.credentials.held:
            role_held = "device" if enrols else kit.role
            return me.credentials.connection(), FleetMember(role_held, me.id, kit.coordinates)
    return connection, FleetMember(kit.role, kit.id, kit.coordinates)
