"""The commands of `fedbus fleet` that add, list, extend, reissue and revoke members."""

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from fedbus.cli.options import Json, option
from fedbus.cli.render.output import Output
from fedbus.cli.render.text import count, table
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.members_db import MemberEntry
    from fedbus_broker.security.acl import MemberRole

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The fleet folder.")]
HOST_HELP = "The broker's name or IP address, as devices reach it. Give any number."
NO_COPY = (
    "No server has a copy of that. `fleet serve` gives them one when they connect. Until then only "
    "this folder knows, so back it up."
)
SECURE_JOBS = (
    "Devices now refuse any secure job that has a revoked key holder. If one runs or repeats, stop "
    "it, and go on with `fedbus submit --from`."
)
# The roles that each option is for.
OPTION_ROLES = {
    "coordinator": ("server",),
    "devices": ("enrolment",),
    "days": ("enrolment", "operator", "viewer"),
    "host": ("site",),
    "port": ("site",),
}
DAYS_HELP = "How long the kit lasts. By default 30 for enrolment, and 365 for an operator."
Name = Annotated[str, typer.Argument(metavar="NAME", help="Its id.")]
Timeout = Annotated[
    float, option("--timeout", "SECONDS", "How long to wait for a leader and servers.", min=0)
]
SiteHost = Annotated[list[str] | None, option("--host", "NAME", f"site: {HOST_HELP}")]
SitePort = Annotated[
    int | None, option("--port", "N", "site: its port. By default 8883.", min=1, max=65535)
]


class RoleChoice(StrEnum):
    """The roles that `fedbus fleet add` accepts."""

    device = "device"
    server = "server"
    coordinator = "coordinator"
    operator = "operator"
    viewer = "viewer"
    enrolment = "enrolment"
    site = "site"


def add(
    folder: Folder,
    role: Annotated[RoleChoice, typer.Argument(metavar="ROLE", help=", ".join(RoleChoice) + ".")],
    name: Name,
    coordinator: Annotated[
        bool, option("--coordinator", None, "server: it may run a coordinator too.")
    ] = False,
    devices: Annotated[
        int | None,
        option(
            "--devices", "N", "enrolment: how many it lets in. By default 100.", min=1, max=10**9
        ),
    ] = None,
    days: Annotated[float | None, option("--days", "N", DAYS_HELP)] = None,
    host: SiteHost = None,
    port: SitePort = None,
    json: Json = False,
) -> None:
    """Make a kit for a new member, or a folder for a new site."""
    from fedbus.fleet.folder import ENROLMENT_DEVICES, FleetFolder
    from fedbus.fleet.serve import await_reload
    from fedbus.fleet.settings import check_hosts

    _check_options(
        role, coordinator=coordinator or None, devices=devices, days=days, host=host, port=port
    )
    output, fleet = Output(json), FleetFolder(folder)
    if role != RoleChoice.site:
        places = devices or ENROLMENT_DEVICES
        path = fleet.add(
            cast("MemberRole", role.value), name, coordinates=coordinator, places=places, days=days
        )
        told = f"Wrote the kit {path}. Move it to the machine that will use it."
        told += _until(fleet, name)
    elif host:
        path = fleet.add_site(name, check_hosts(tuple(host)), port or 8883)
        told = f"Wrote {path}. Move it to the site, and run `fedbus fleet serve` on it there."
    else:
        raise FedbusError("A site has a broker of its own. Give its name with --host.")
    if not await_reload(fleet) and role != RoleChoice.device:
        told += " A Mosquitto that runs without `fleet serve` needs a SIGHUP."
    output.result({"id": name, "role": role.value, "path": path}, told)


def list_(folder: Folder, json: Json = False) -> None:
    """Show the members, and when their certificates expire."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.listing import describe, members

    output, now = Output(json), time.time()
    described = [describe(entry, now) for entry in members(FleetFolder(folder))]
    for member in described:
        output.record(member)
    if not json:
        rows = [["" if cell is None else cell for cell in member.values()] for member in described]
        output.say(*table([[name.replace("_", " ") for name in described[0]], *rows]))


def extend(
    folder: Folder,
    name: Name,
    devices: Annotated[
        int | None, option("--devices", "N", "enrolment: how many more.", min=1, max=10**9)
    ] = None,
    days: Annotated[float | None, option("--days", "N", "How long it lasts, from now.")] = None,
) -> None:
    """Top up an enrolment kit, or make it or an operator's or a viewer's kit last longer."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.serve import await_reload

    say, fleet = Output(as_json=False).say, FleetFolder(folder)
    entry = _member(fleet, name)
    _check_options(entry.role, devices=devices, days=days)
    if devices is None and days is None:
        raise FedbusError("Say by how much: give --days, --devices or both.")
    renewed = fleet.extend(name, places=devices or 0, days=days)
    await_reload(fleet)
    places = _member(fleet, name).places
    room = "" if places is None else f" It has room for {count(places, 'more device')}."
    say(f"Extended {entry.id}.{_until(fleet, name)}{room}")
    if renewed:
        say(f"That takes new certificates. Copy {renewed}/cert*.pem into every copy of the kit.")


def reissue(
    folder: Folder,
    name: Name,
    days: Annotated[float | None, option("--days", "N", DAYS_HELP)] = None,
    host: SiteHost = None,
    port: SitePort = None,
    timeout: Timeout = 10,
) -> None:
    """Give a member a new key under its name, and revoke the old key.

    A site gets a new kit for its bridge, or with --host a whole new folder.
    """
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.settings import HUB, check_hosts

    say, fleet = Output(as_json=False).say, FleetFolder(folder)
    old = _member(fleet, name)
    _check_options(old.role, days=days, host=host, port=port)
    if port and not host:
        raise FedbusError("--port is for a new site folder. Give --host too.")
    path = fleet.reissue(name, days, check_hosts(tuple(host or ())), port or 8883)
    if path is None and old.via and _member(fleet, old.via).role == "site":
        say(f"{old.id} may count again. Reissue it in the folder at the site {old.via} too.")
    elif path is None:
        say(
            f"Revoked the key of {old.id}, which may now enrol again. Start its agent with a live "
            f"enrolment kit and --id {old.id}, and with no key-*.pem or cert-*.pem in its state "
            "folder."
        )
    else:
        use = "Put it in the place of the old kit, and restart whatever uses it."
        if old.role == "site" and not host:
            use = (
                "Put it in the place of `bridge` in the site's folder, and restart `fleet serve`. "
                "Then copy that folder's hub.pem into the site's servers' kits, and restart those."
            )
        elif host:
            use = "Move it to the site, and give the site's members kits from it."
        say(f"Revoked the key of {old.id}, and wrote {path}.{_until(fleet, name)} {use}")
    say(reloaded(fleet, "The broker passes nothing more to or from the old key."))
    if fleet.settings.site == HUB:
        _tell_servers(fleet, timeout)  # or else `fleet serve` does, later
    say(*_aftermath(fleet, [old]))


def revoke(
    folder: Folder,
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Their ids.")],
    site: Annotated[
        str | None, option("--site", "NAME", "At the hub: they are devices of this site.")
    ] = None,
    timeout: Timeout = 10,
) -> None:
    """Shut members out for good, even those that are connected."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.settings import HUB

    say, fleet = Output(as_json=False).say, FleetFolder(folder)
    entries = fleet.revoke(names, site)
    say(f"Revoked {', '.join(entry.id for entry in entries)}.")
    if site is not None:
        say(f"To shut them out of the broker too, revoke them in the folder at the site {site}.")
    else:
        say(reloaded(fleet, "The broker passes nothing more to or from them."))
    devices = [entry.id for entry in entries if entry.role == "device"]
    cause = _tell_servers(fleet, timeout) if fleet.settings.site == HUB else None
    say(*_aftermath(fleet, entries))
    if devices and fleet.settings.site != HUB:
        again = f"fedbus fleet revoke DIR {' '.join(devices)} --site {fleet.settings.site}"
        say(f"To drop them from the open round too, run this at the hub: {again}")
    elif devices and cause:
        raise FedbusError(
            "The servers have not been told to drop them from the open round, so an update that "
            f"they hold already may still count.\n{cause}"
        )
    elif devices:
        say("The servers no longer count them.")


def check_days(days: float) -> float:
    if not 0 < days <= 10_000:
        raise FedbusError(f"--days is {days:g}. Give more than 0, and at most 10,000.")
    return days


def _check_options(role: str, **given: Any) -> None:
    for name, value in given.items():
        if value not in (None, []) and role not in (roles := OPTION_ROLES[name]):
            raise FedbusError(f"--{name} is only for the role {' or '.join(roles)}. Leave it out.")
    if given["days"] is not None:
        check_days(given["days"])


def _member(fleet: "FleetFolder", name: str) -> "MemberEntry":
    with fleet.members_db() as db:
        return fleet.member(db, name)


def _until(fleet: "FleetFolder", name: str) -> str:
    """A sentence to append, for a kit that does not renew itself."""
    entry = _member(fleet, name)
    day = time.strftime("%Y-%m-%d", time.gmtime(entry.expires))
    return f" It lasts until {day}." if entry.role in OPTION_ROLES["days"] else ""


def reloaded(fleet: "FleetFolder", effect: str) -> str:
    """Waits for the broker to load a change, and returns what to say of that."""
    from fedbus.fleet.serve import await_reload

    if await_reload(fleet):
        return effect
    return (
        "No `fleet serve` has loaded the change. It holds from the broker's next start, or "
        "from a SIGHUP to a Mosquitto that runs by itself."
    )


def _aftermath(fleet: "FleetFolder", revoked: "list[MemberEntry]") -> list[str]:
    """Waits for a daemon to store the revocations, and returns what to say of them."""
    from fedbus.fleet.serve import await_copy
    from fedbus_broker.security.acl import VOUCHING

    lines = ["The servers keep a copy of that." if await_copy(fleet) else NO_COPY]
    return [*lines, SECURE_JOBS] if any(entry.role in VOUCHING for entry in revoked) else lines


def _tell_servers(fleet: "FleetFolder", timeout: float) -> str | None:
    """Returns the cause if they could not be told of the revocations."""
    import asyncio

    from fedbus.client.client import Client
    from fedbus.fleet.revocation.servers_copy import ServersCopy

    async def tell() -> None:
        async with Client(ServersCopy.connection(fleet), timeout=timeout) as client:
            await ServersCopy(fleet, client).agree()

    try:
        asyncio.run(tell())
    except FedbusError as error:
        return str(error)
    return None
