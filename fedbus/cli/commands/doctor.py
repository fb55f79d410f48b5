"""`fedbus doctor`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from fedbus.cli.commands.daemons import Id, State, limit_threads
from fedbus.cli.options import Json, option
from fedbus.cli.render.output import Output

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus_broker.security.acl import Member


def doctor(
    link: "ConnectionOptions",
    id: Id = None,
    state: State = None,
    data: Annotated[Path | None, option("--data", "PATH", "A device's data, to read.")] = None,
    job_file: Annotated[
        Path | None, option("--job", "JOB.toml", "Read the data as this job would.")
    ] = None,
    json: Json = False,
) -> None:
    """Check the way to the broker, its rules and limits, and a device's data.

    Give it the options of the daemon that has trouble, and stop that daemon first.
    """
    limit_threads(1)
    import asyncio

    from fedbus.fleet.doctor import Examination, Finding, examine_data
    from fedbus.job.file import read_job

    output, verdicts = Output(json), set[str]()
    settings = read_job(job_file).data if job_file else None

    def report(finding: Finding) -> None:
        verdicts.add(finding.verdict)
        output.result(finding._asdict(), f"{finding.verdict:8} {finding.check:13} {finding.text}")

    async def examine(link: "ConnectionOptions", member: "Member | None") -> None:
        for address in link.endpoint.addresses:
            async for finding in Examination(link, address, member).findings():
                report(finding)

    with ExitStack() as stack:
        asyncio.run(examine(*_credentials(stack, link, id, state)))
    if data:
        report(examine_data(data.expanduser(), settings))
    if "fault" in verdicts:
        raise typer.Exit(2)


def _credentials(
    stack: ExitStack, link: "ConnectionOptions", id: str | None, state: Path | None
) -> tuple["ConnectionOptions", "Member | None"]:
    """The credentials that the daemon or command would use, and whose they are."""
    from fedbus.daemon.identity import default_state, identity
    from fedbus_broker.security.acl import Kind, Member

    if (kit := link.member) is None:
        user = link.endpoint.login(link.endpoint.addresses[0])[0]
        name, _, role = (user or "").partition("@")
        kinds: list[Kind] = [kind for kind in get_args(Kind) if kind == (role or "device")]
        return link, Member(kinds[0], id or name) if kinds and (id or name) else None
    if kit.role in ("operator", "viewer"):
        seat = link.seat()
        stack.callback(seat.leave)
        return seat.link, Member(kit.role, seat.id)
    enrols = kit.role == "enrolment"
    daemon = "agent" if enrols or kit.role == "device" else kit.role
    folder = state or default_state(daemon, link.fleet_name, id if enrols else kit.id)
    if folder.expanduser().exists():
        me = stack.enter_context(identity(daemon, link, id, folder))
        if me.credentials and me.credentials.held:
            role_held = "device" if enrols else kit.role
            return me.credentials.link(), Member(role_held, me.id, kit.coordinates)
    return link, Member(kit.role, kit.id, kit.coordinates)
