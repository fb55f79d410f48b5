"""`fedbus fleet`: the commands that make and keep a secure fleet."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.commands.fleet_members import (
    HOST_HELP,
    Folder,
    add,
    check_days,
    extend,
    list_,
    reissue,
    reloaded,
    revoke,
)
from fedbus.cli.options import MetricsHost, MetricsPort, add_command, option
from fedbus.cli.render.output import Output
from fedbus.cli.render.text import count, table
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus_broker.security.acl import MemberRole

Port = Annotated[int, option("--port", "N", "The broker's port.", min=1, max=65535)]
Fleet = Annotated[str, option("--fleet", "NAME", "The fleet's name.")]
Prefix = Annotated[str, option("--topic-prefix", "PREFIX", "Begins each topic.")]


def init(
    folder: Folder,
    host: Annotated[list[str], option("--host", "NAME", HOST_HELP)],
    port: Port = 8883,
    fleet: Fleet = "default",
    topic_prefix: Prefix = "fedbus",
    servers: Annotated[int, option("--servers", "N", "Kits for servers.", min=1, max=64)] = 2,
    devices: Annotated[
        int, option("--devices", "N", "How many the enrolment kit lets in.", min=1, max=10**9)
    ] = 100,
    days: Annotated[
        float, option("--days", "N", "How long a daemon's certificate lasts, unrenewed.")
    ] = 730,
    secure_only: Annotated[
        bool, option("--secure-only", None, "Its devices take part in secure jobs only.")
    ] = False,
) -> None:
    """Make an authority, a Mosquitto configuration and the first kits."""
    from fedbus.fleet.folder import ENROLMENT_DAYS, OPERATOR_DAYS, FleetFolder
    from fedbus.fleet.settings import Settings, check_hosts
    from fedbus_core.protocol.topics import Topics

    Topics(fleet, topic_prefix)
    hosts, days = check_hosts(tuple(host)), check_days(days)
    settings = Settings(
        fleet=fleet,
        topic_prefix=topic_prefix,
        hosts=hosts,
        port=port,
        days=days,
        secure_only=secure_only,
    )
    with FleetFolder.create(folder, settings) as made:
        for number in range(servers):
            made.add("server", f"server-{number + 1}", coordinates=True)
        made.add("coordinator", "coordinator-1")
        made.add("operator", "operator")
        made.add("viewer", "viewer")
        made.add("enrolment", "enrolment", places=devices)
    place = shlex.quote(str(folder))
    kits = f"{place}/kits"
    steps = [
        ("On the broker's machine", f"fedbus fleet serve {place}"),
        *(("On a server", f"fedbus server --kit {kits}/server-{n + 1}") for n in range(servers)),
        ("On a coordinator", f"fedbus coordinator --kit {kits}/coordinator-1"),
        ("On each device", f"fedbus agent --kit {kits}/enrolment --data PATH"),
        ("To train", f"fedbus submit JOB.toml --kit {kits}/operator"),
    ]
    Output(as_json=False).say(
        f"Made the fleet {fleet!r} at {settings.url}. Keep {folder} secret, and back it up.",
        f"The enrolment kit lets in {count(devices, 'device')} within {ENROLMENT_DAYS:g} days.",
        f"The operator's kit lasts {OPERATOR_DAYS:g} days. `fedbus fleet extend` prolongs either.",
        "",
        *table(steps),
        "",
        f"Or run the broker, two servers and the coordinator here: fedbus fleet up {place}",
    )


def serve(
    folder: Folder,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: str = "info",
) -> None:
    """Run the fleet's Mosquitto, enrol devices and renew certificates."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.serve import serve

    serve(FleetFolder(folder), None if metrics_port is None else (metrics_host, metrics_port))


def up(
    folder: Folder,
    members: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME...]", help="Default: server-1, server-2 and coordinator-1."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        option("--metrics-port", "N", "The first of a port for each process.", min=0, max=65535),
    ] = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: str = "info",
) -> None:
    """Run the broker, servers and a coordinator on this machine, and restart any that ends."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.hub import run_hub

    metrics = None if metrics_port is None else (metrics_host, metrics_port)
    run_hub(FleetFolder(folder), members or (), log_level, metrics)


def add_host(
    folder: Folder,
    hosts: Annotated[list[str], typer.Argument(metavar="NAME...", help=HOST_HELP)],
) -> None:
    """Let members reach the broker under another name too."""
    from fedbus.fleet.folder import FleetFolder
    from fedbus.fleet.settings import check_hosts

    say, fleet = Output(as_json=False).say, FleetFolder(folder)
    interfaces = fleet.settings.interfaces
    fleet.add_hosts(check_hosts(tuple(hosts)))
    say(reloaded(fleet, f"The broker's certificate is for {', '.join(fleet.settings.hosts)}."))
    if fleet.settings.interfaces != interfaces:
        say("It does not listen there yet. Restart `fedbus fleet serve`.")
    say(
        "Kits that you have moved go on with the names that they have. To change one, put this in "
        f'its kit.toml: broker = "{fleet.settings.url}"'
    )


def backup(
    folder: Folder, copy: Annotated[Path, typer.Argument(metavar="COPY", help="A new folder.")]
) -> None:
    """Copy the fleet folder. `fleet serve` may be running."""
    from fedbus.fleet.backup import back_up
    from fedbus.fleet.folder import FleetFolder

    back_up(FleetFolder(folder), copy)
    Output(as_json=False).say(f"Wrote {copy}. It holds the signing key, so keep it secret.")


def acl(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A fleet folder, for its own rules.")
    ] = None,
    server: Annotated[list[str] | None, option("--server", "ID", "A server.")] = None,
    coordinator_id: Annotated[
        list[str] | None, option("--coordinator", "ID", "A coordinator, or a server that runs one.")
    ] = None,
    operator: Annotated[list[str] | None, option("--operator", "NAME", "An operator.")] = None,
    viewer: Annotated[list[str] | None, option("--viewer", "NAME", "One who only reads.")] = None,
    device: Annotated[list[str] | None, option("--device", "ID", "A device.")] = None,
    any_device: Annotated[
        bool, option("--any-device", None, "Every other user of the broker may be a device.")
    ] = False,
    fleet: Fleet = "default",
    topic_prefix: Prefix = "fedbus",
) -> None:
    """Print Mosquitto access rules for a broker of your own. Give each option any number of ids."""
    from fedbus_broker.security.acl import FleetMember, shared_broker_rules
    from fedbus_core.protocol.topics import Topics, check_id

    def ids(given: list[str] | None) -> list[str]:
        listed = (id.strip() for text in given or () for id in text.split(","))
        return list(dict.fromkeys(check_id(id, "an id") for id in listed if id))

    servers, coordinators = ids(server), ids(coordinator_id)
    named: dict[MemberRole, list[str]] = {
        "coordinator": [id for id in coordinators if id not in servers],
        "operator": ids(operator),
        "viewer": ids(viewer),
        "device": ids(device),
    }
    members = [FleetMember("server", id, id in coordinators) for id in servers]
    members += [FleetMember(role, id) for role, group in named.items() for id in group]
    if bool(folder) == bool(members or any_device):
        raise FedbusError(
            "Give either a fleet folder, or the members, as in `fedbus fleet acl --server s1 "
            "--coordinator s1 --operator me --device pump-1,pump-2`."
        )
    if folder:
        from fedbus.fleet.folder import FleetFolder

        own = FleetFolder(folder)
        with own.members_db() as db:
            print(own.rules(db), end="")
    else:
        print(*shared_broker_rules(Topics(fleet, topic_prefix), members, any_device), sep="\n")


app = typer.Typer(
    name="fleet",
    help="Make a secure fleet, run its broker, and manage its kits.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for function in (init, up, serve, add, list_, extend, reissue, revoke, add_host, backup, acl):
    add_command(app, function)
