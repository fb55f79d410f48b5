"""Who may read and write which topics, and which topics cross a site's bridge.

A device's user name at the broker is its id. Every other user name is ID@ROLE. An id cannot contain
"@", so a device can never take the user name of a server, or the reverse.

A fleet's own Mosquitto knows a client by its *login*, the common name in its certificate. That is
the user name and a tag of the member's key, so rights that are given to one key pass to no other
key of that name. A device's first key has no tag, since one pattern serves all such devices. Nor
have the keys that release 0.1.0 gave out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedbus_core.protocol.topics import Peer, RoleName, Topics

MemberRole = Literal[
    "device", "server", "coordinator", "operator", "viewer", "enrolment", "site", "registrar"
]

# The broker allows one connection to a user name. A kit that is used by several programs at once
# has a name, and a certificate, for each of its seats.
SEATS: dict[MemberRole, int] = {"operator": 8, "viewer": 8, "enrolment": 32}
RENEWING: tuple[MemberRole, ...] = ("device", "server", "coordinator")
KEEPERS: tuple[MemberRole, ...] = ("server", "coordinator")  # of a copy of the revocations
VOUCHING: tuple[MemberRole, ...] = (*KEEPERS, "site")  # whose keys vouch for key holders
SITE_SERVERS = 8
# The roles that exchange messages with a server on any of the fleet's brokers.
ACROSS_SITES: tuple[RoleName, ...] = ("server", "coordinator", "operator", "viewer")
TAG_LETTERS = 12
LOGIN_LETTERS = 64  # the most that a certificate's common name may have
WHOEVER = "%u"  # in a Mosquitto pattern, the user's name


class AccessRule(NamedTuple):
    """Permission to read or to write one topic filter."""

    access: Literal["read", "write"]
    topic: str


@dataclass(frozen=True, slots=True)
class FleetMember:
    """A device, daemon or person that the broker's access rules name."""

    role: MemberRole
    id: str
    coordinates: bool = False  # a server that may run a coordinator too
    revoked: bool = False
    tag: str = ""  # of its key, if its logins have one


def seat_id(id: str, seat: int) -> str:
    return id if seat == 1 else f"{id}.{seat}"


def seat_ids(member: FleetMember) -> list[str]:
    return [seat_id(member.id, seat + 1) for seat in range(SEATS.get(member.role, 1))]


def user_name(role: MemberRole, id: str) -> str:
    return id if role == "device" else f"{id}@{role}"


def login(user: str, tag: str) -> str:
    """Mosquitto applies no pattern to a name with a "+", so an unknown tag has no rights at all."""
    return f"{user[: LOGIN_LETTERS - len(tag) - 1]}+{tag}" if tag else user


def member_id(user: str) -> str:
    """The member that a user name belongs to."""
    id, _, role = user.partition("@")
    return id.partition(".")[0] if role in SEATS else id


def site_servers(site: str) -> list[str]:
    """The ids of a site's servers. They are fixed, so adding a server changes no bridge rule."""
    return [f"{site}-{number + 1}" for number in range(SITE_SERVERS)]


def site_prefix(site: str) -> str:
    """The start of every device id at a site. It keeps ids unique across sites."""
    return f"{site}."


def certify(topics: Topics, user: str) -> str:
    """Where a member asks the registrar for a certificate."""
    return f"{topics.root}certify/{user}"


def certified(topics: Topics, user: str) -> str:
    """Where the registrar answers it."""
    return f"{topics.root}certified/{user}"


def kept(topics: Topics, user: str) -> str:
    """Where a daemon shows `fleet serve` the revocations that it keeps."""
    return f"{topics.root}kept/{user}"


def keep(topics: Topics, user: str) -> str:
    """Where `fleet serve` answers it, with the revocations to keep."""
    return f"{topics.root}keep/{user}"


def revoked_holders(topics: Topics, site: str) -> str:
    """Where a fleet folder lists the revoked keys that could vouch for a key holder."""
    return f"{topics.root}revoked/{site}"


def rules(topics: Topics, role: MemberRole, id: str, coordinates: bool = False) -> list[AccessRule]:
    """The rules that a role needs for its work, apart from what concerns its key."""
    t, reads, writes = topics, [], []
    watched = [t.state, t.status("+", "+"), t.round("+", "trigger", "+"), t.round("+", "summary")]
    if role == "device":
        reads = [t.inbox(Peer(role, id), "server", "+"), t.rollcall("+")]
        reads += [t.round("+", "model", "+")]
        writes = [t.round("+", kind, "+", id) for kind in ("update", "request")]
        writes += [t.inbox(Peer("server", "+"), role, id), t.status(role, id)]
    elif role == "server":
        reads = [t.round("+", kind, id, "+") for kind in ("update", "request", "aggregate")]
        reads += [t.inbox(Peer(role, id), "+", "+"), t.round("+", "merged", "+"), *watched]
        writes = [t.inbox(Peer("device", "+"), role, id), t.round("+", "model", id), t.rollcall(id)]
        writes += _server_says(t, id)
    elif role == "coordinator":  # as a key holder, which one that runs in a server never is
        reads = [t.inbox(Peer(role, id), "server", "+")]
        writes = [t.inbox(Peer("server", "+"), role, id)]
    elif role == "operator":
        reads = [t.inbox(Peer(role, id), "+", "+"), t.census("+"), *watched]
        writes = [t.command(id), t.inbox(Peer("server", "+"), role, id)]
    elif role == "viewer":  # a server answers it with no model, and takes no order from it
        reads = [t.inbox(Peer(role, id), "server", "+"), t.census("+"), *watched]
        writes = [t.inbox(Peer("server", "+"), role, id)]
    elif role == "site":
        reads, writes = crossing(t, id)
    if role in ("server", "operator", "viewer"):
        reads, writes = [*reads, t.echo(role, id)], [*writes, t.echo(role, id)]
    if role == "coordinator" or coordinates:
        reads += [t.report("+", "+"), t.command("+"), t.state]
        reads += [t.status("server", "+"), t.status("coordinator", "+")]
        writes += [t.state, t.round("+", "trigger", "+"), t.round("+", "summary")]
        writes += [t.report("coordinator", id), t.status("coordinator", id)]
        writes += [t.inbox(Peer("operator", "+"), "coordinator", id)]
    return _allow(reads, writes)


def crossing(topics: Topics, site: str) -> tuple[list[str], list[str]]:
    """The topics bridged from the hub to a site, and back. Devices' topics stay at the site."""
    t = topics
    inward = [t.state, t.round("+", "trigger", "+"), t.round("+", "merged", "+")]
    inward += [t.status("coordinator", "+"), revoked_holders(t, "+")]
    outward = [revoked_holders(t, site)]
    for id in site_servers(site):
        inward += [t.inbox(Peer("server", id), sender, "+") for sender in ACROSS_SITES]
        inward += [t.round("+", "aggregate", id, "+")]
        outward += _server_says(t, id)
    return inward, outward


def _server_says(t: Topics, id: str) -> list[str]:
    """What a server writes that is not for its devices, and so crosses a bridge."""
    inboxes = [t.inbox(Peer(to, "+"), "server", id) for to in ACROSS_SITES]
    exchange = [t.round("+", "aggregate", "+", id), t.round("+", "merged", id)]
    return [*inboxes, t.report("server", id), t.status("server", id), t.census(id), *exchange]


def fleet_rules(
    topics: Topics, members: Iterable[FleetMember], on_hold: bool = False
) -> Iterator[str]:
    """The lines of an ACL file for a fleet's own broker. A device without a tag needs no listing.

    With `on_hold`, members reach the registrar and nobody else. Devices keep their rules, since
    they talk to servers only.
    """
    devices = rules(topics, "device", WHOEVER) + _key_rules(topics, "device", WHOEVER)
    yield "# Devices"
    yield from (f"pattern {access} {topic}" for access, topic in devices)
    for member in members:
        for id in seat_ids(member):
            user = user_name(member.role, id)
            if member.revoked:
                yield from ("", f"user {login(user, member.tag)}", "topic deny #")
                continue
            own = rules(topics, member.role, id, member.coordinates)
            if on_hold and member.role != "device":
                own = _during_hold(topics, member.role, id, own)
            own = list(dict.fromkeys([*own, *_key_rules(topics, member.role, id)]))
            yield from _section(login(user, member.tag), own)
            if member.role != "device" and not member.tag:
                yield from _no_device(devices, member.role, user, own)


def shared_broker_rules(
    topics: Topics, members: Iterable[FleetMember], anyone: bool
) -> Iterator[str]:
    """The ACL lines for a broker with other users. With `anyone`, each of those may be a device."""
    devices = rules(topics, "device", WHOEVER) if anyone else []
    yield from (f"pattern {access} {topic}" for access, topic in devices)
    for member in members:
        user = user_name(member.role, member.id)
        own = rules(topics, member.role, member.id, member.coordinates)
        yield from _section(user, own)
        if member.role != "device":
            yield from _no_device(devices, member.role, user, own)


def _allow(reads: Iterable[str], writes: Iterable[str]) -> list[AccessRule]:
    found = [AccessRule("read", topic) for topic in reads]
    found += [AccessRule("write", topic) for topic in writes]
    return list(dict.fromkeys(found))


def _key_rules(t: Topics, role: MemberRole, id: str) -> list[AccessRule]:
    """For certificates and revocations, which only a fleet's own broker deals in."""
    user, lists = user_name(role, id), revoked_holders(t, "+")
    reads, writes = [], []
    if role in (*RENEWING, "enrolment"):
        reads, writes = [certified(t, user)], [certify(t, user)]
    if role in KEEPERS:
        reads, writes = [*reads, keep(t, user)], [*writes, kept(t, user)]
    if role == "registrar":
        reads, writes = [certify(t, "+"), kept(t, "+")], [certified(t, "+"), keep(t, "+"), lists]
    if role in (*RENEWING, "registrar"):
        reads.append(lists)
    return _allow(reads, writes)


def _during_hold(t: Topics, role: MemberRole, id: str, own: list[AccessRule]) -> list[AccessRule]:
    """A member may still test the broker, and leave a last will, as it does on connecting."""
    return [rule for rule in own if rule.topic in (t.echo(role, id), t.status(role, id))]


def _section(user: str, own: list[AccessRule]) -> list[str]:
    return ["", f"user {user}", *(f"topic {access} {topic}" for access, topic in own)]


def _no_device(
    patterns: list[AccessRule], role: MemberRole, user: str, own: list[AccessRule]
) -> Iterator[str]:
    """Denies the devices' patterns to another role, since Mosquitto applies them to every user."""
    for access, pattern in patterns:
        topic = pattern.replace(WHOEVER, user)
        # A denial also blocks writing, so a server is not denied the topics that it broadcasts on.
        if AccessRule(access, topic) not in own and not (role == "server" and topic == pattern):
            yield f"topic deny {topic}"
