"""`doctor`'s checks of the way to a broker, and of the broker's rules and limits.

What it publishes on a fleet's topics is empty, and every role ignores an empty message.
"""

import asyncio
import secrets
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from fedbus.client.connection import ConnectionOptions, dotted_name
from fedbus.doctor.finding import Finding
from fedbus_broker.mqtt.address import Address
from fedbus_broker.mqtt.errors import Failure
from fedbus_broker.mqtt.probe import dot_fault, probe
from fedbus_broker.security import acl
from fedbus_broker.security.acl import FleetMember
from fedbus_core import limits
from fedbus_core.protocol.control import HEARTBEAT
from fedbus_core.protocol.topics import Peer
from fedbus_core.transfer.sender import CHUNK_SIZES

DELAY_SECONDS = 0.025  # Nagle's algorithm waits for a delayed acknowledgement, 40 ms on Linux
DENIED = "Not authorized"
PORTS = "Check the port and the scheme: mqtt:// is usually 1883, and mqtts:// 8883."
ACCESS_CURE = "`fedbus fleet acl` prints the rules that it needs."
KIT_ACCESS_CURE = (
    "If the log of `fleet serve` says that it waits for revocations, start the daemons that it "
    "names. If not, the fleet folder may be a backup from before this kit: see `fedbus fleet "
    "list`, and add or reissue the name."
)

# For a failure to connect: text to find in its cause, the check to blame, and the advice.
# The first row that matches is used.
CURES = (
    ("the proxy", "proxy", "Check --proxy, and that it allows CONNECT to the broker's port."),
    ("the broker said", "connection", "That is the broker's own cause."),
    ("clock", "clock", "Set the clock. If it is right, renew the broker's certificate."),
    ("mismatch", "certificate", "Use a name that the broker's certificate lists."),
    ("certificate:", "certificate", "Give the broker's authority with --ca, or this fleet's kit."),
    ("revoked", "certificate", "This member has been revoked. See `fedbus fleet reissue`."),
    (
        "certificate expired",
        "certificate",
        "Unless the broker's clock is wrong, see `fedbus fleet extend`, or `reissue` for a daemon.",
    ),
    ("certificate required", "certificate", "Give --kit, or --cert and --key."),
    ("unknown ca", "certificate", "The broker does not know this client's authority."),
    ("bad certificate", "certificate", "Check the broker's clock, and that the kit is its own."),
    ("not authorised", "login", "Give --user, and --password-file or FEDBUS_PASSWORD."),
    ("no such host", "host", "Check the name, and this machine's DNS."),
    ("refused", "port", f"Nothing listens on that port. Check that the broker runs. {PORTS}"),
    ("no answer", "port", f"A firewall may be in the way. {PORTS}"),
    ("unreachable", "host", "Check this machine's network."),
    ("", "port", f"What listens there may speak another protocol, or want a certificate. {PORTS}"),
)
# The sensor broker has options of its own, and no kit.
SENSOR_CURES = {
    "certificate:": "Give the broker's authority with --sensor-ca.",
    "revoked": "Give another --sensor-cert.",
    "certificate expired": "Renew --sensor-cert, unless the broker's clock is wrong.",
    "certificate required": "Give --sensor-cert and --sensor-key.",
    "bad certificate": "Check the broker's clock, and --sensor-cert.",
    "not authorised": "Give --sensor-user, and --sensor-password-file or FEDBUS_SENSOR_PASSWORD.",
}


def connection_fault(address: Address, failure: Failure, *, to_sensors: bool = False) -> Finding:
    cause, part, cure = next(row for row in CURES if row[0] in str(failure).lower())
    if to_sensors:
        part, cure = "sensor broker", SENSOR_CURES.get(cause, cure)
    return Finding(part, "fault", f"Cannot connect to {address}: {failure}. {cure}")


class Examination:
    """Runs the checks on one broker address. Without a `member`, its own access is not checked."""

    def __init__(
        self, connection: ConnectionOptions, address: Address, member: FleetMember | None
    ) -> None:
        self._topics, self._broker = connection.topics, connection.endpoint
        self._address, self._member = address, member
        self._client_id = connection.client_id
        self._access_cure = KIT_ACCESS_CURE if connection.kit else ACCESS_CURE
        self._probe = partial(probe, self._broker, address, connection.client_id)
        self._nowhere = f"{connection.topics.root}doctor"  # a topic that nobody reads

    async def findings(self) -> AsyncIterator[Finding]:
        try:
            async with self._probe() as connection:
                version = connection.version
        except Failure as failure:
            yield connection_fault(self._address, failure)
            return
        yield Finding("connection", "ok", f"{self._address} speaks MQTT {version}.")
        checks: list[Callable[[], Awaitable[Finding | None]]] = [self._dots, self._topic_depth]
        checks += [self._client_ids, self._delay, self._packet_limit]
        if version == "5":
            checks += [self._own_rules, self._others_rules]
        else:
            yield Finding("access", "warning", "Not checked: MQTT 3.1.1 hides what it refuses.")
        for check in (*checks, self._leader):
            try:
                if finding := await check():
                    yield finding
                    if finding.check == "topics":  # every later check would fail for that cause
                        return
            except Failure as failure:
                yield Finding(
                    "connection",
                    "fault",
                    f"It broke during a check: {failure}. Stop any daemon that has this identity, "
                    "since the two push each other off the broker.",
                )
                return

    async def _topic_depth(self) -> Finding | None:
        """Some brokers hang up on a topic of many levels. An inbox's has the most."""
        levels = self._topics.inbox(Peer("server", "a"), "device", "b").count("/") + 1
        deep = "/".join([self._nowhere, *"abcd"])
        if await self._can_pass(0, deep) or not await self._passes(0):
            return None
        return Finding(
            "topics",
            "fault",
            f"The broker hangs up on a topic of {levels} levels, which Fedbus needs with this "
            "prefix. Give all daemons a --topic-prefix of fewer levels.",
        )

    async def _dots(self) -> Finding | None:
        member = self._member.id if self._member else ""
        if (dotted := dotted_name(self._topics, member)) is None:
            return None
        fault = await dot_fault(self._broker, self._address, self._client_id, self._nowhere, dotted)
        return Finding("topics", "fault", fault) if fault else None

    async def _client_ids(self) -> Finding | None:
        """An id that Fedbus has made cannot be guessed, and one that the user gives may be."""
        if not self._client_id or not (self._broker.cert or self._broker.login(self._address)[0]):
            return None
        try:
            async with self._probe() as own, probe(self._broker, self._address):
                await own.send((self._nowhere, b""))
        except Failure:  # the broker has refused the other id, or has made the same of both
            return Finding("client id", "ok", "The broker ties a client id to its login.")
        return Finding(
            "client id",
            "fault",
            f"The broker lets a login take any client id, so any other could connect as "
            f"{self._client_id!r} and push this one off. Leave out --client-id, or for Mosquitto "
            "add `use_username_as_clientid true`.",
        )

    async def _delay(self) -> Finding:
        """Times two acks that are due together. A broker without TCP_NODELAY delays the second."""
        gaps, message = [], (self._nowhere, b"")
        async with self._probe() as connection:
            for _ in range(9):
                first, second = await connection.send(message, message)
                gaps.append(second.at - first.at)
        if (gap := statistics.median(gaps)) < DELAY_SECONDS:
            return Finding("delay", "ok", "The broker sends small messages at once.")
        return Finding(
            "delay",
            "warning",
            f"The broker holds small messages back for {gap * 1000:.0f} ms, at each step of a "
            "round. For Mosquitto, add `set_tcp_nodelay true`.",
        )

    async def _packet_limit(self) -> Finding:
        passed = 0
        for size in (*CHUNK_SIZES, limits.CHUNK_BYTES):
            if not await self._can_pass(size + 512):
                break
            passed = size
        else:
            return Finding("packet limit", "ok", f"Chunks of {passed // limits.KIB} KiB pass.")
        limit = f"The broker's packet limit stops chunks of {size // limits.KIB} KiB."
        cure = "For Mosquitto, raise max_packet_size and message_size_limit to 2097152"
        if not passed:
            return Finding("packet limit", "fault", f"{limit} Fedbus needs 16 KiB. {cure}.")
        smaller = f"or start the servers with --chunk-size {passed // limits.KIB}KiB"
        return Finding("packet limit", "warning", f"{limit} {cure}, {smaller}.")

    async def _can_pass(self, size: int, topic: str = "") -> bool:
        """Tries twice, since a daemon with the same identity may have cut the connection."""
        return await self._passes(size, topic) or await self._passes(size, topic)

    async def _passes(self, size: int, topic: str = "") -> bool:
        async with self._probe() as connection:
            try:
                (ack,) = await connection.send((topic or self._nowhere, bytes(size)))
            except Failure:
                return False
        return ack.reason in ("Success", "No matching subscribers", DENIED)

    async def _own_rules(self) -> Finding | None:
        if (member := self._member) is None:
            return Finding("access", "warning", "Not checked: give --kit, or --user as a member.")
        own = acl.rules(self._topics, member.role, member.id, member.coordinates)
        needed = [topic.replace("+", "0") for kind, topic in own if kind == "write"]
        if member.role == "enrolment":
            needed = [acl.certify(self._topics, acl.user_name(member.role, member.id))]
        if not needed:
            return None
        who = f"the {member.role} {member.id}"
        if denied := [topic for topic in needed if not await self._may_write(topic)]:
            fault = f"An access rule keeps {who} from writing to {denied[0]}."
            return Finding("access", "fault", f"{fault} {self._access_cure}")
        return Finding("access", "ok", f"The broker lets {who} write what it must.")

    async def _others_rules(self) -> Finding:
        topics, other, member = self._topics, f"doctor-{secrets.token_hex(4)}", self._member
        foreign = [topics.status("device", other), topics.round(0, "update", other, other)]
        foreign += [
            topics.report("server", other),
            topics.inbox(Peer("device", other), "server", other),
        ]
        if member and member.role != "operator":
            foreign += [topics.command(other)]
        if member and member.role not in ("server", "coordinator"):
            foreign += [topics.state, topics.report("server", member.id)]
        if not (allowed := [topic for topic in foreign if await self._may_write(topic)]):
            return Finding("isolation", "ok", "This client cannot write as another.")
        trial = self._address.loopback and not (self._broker.cert or member)
        return Finding(
            "isolation",
            "warning" if trial else "fault",
            f"The broker lets this client write as another, to {allowed[0]}. "
            "For a real fleet, use `fedbus fleet init` or the rules of `fedbus fleet acl`.",
        )

    async def _may_write(self, topic: str) -> bool:
        async with self._probe() as connection:
            try:
                (ack,) = await connection.send((topic, b""))
            except Failure as failure:
                if "not authorised" in str(failure):  # some brokers hang up to say so
                    return False
                raise
        return ack.reason != DENIED

    async def _leader(self) -> Finding | None:
        if self._member and self._member.role in ("device", "enrolment"):
            return None  # it may not read the state
        async with self._probe() as connection:
            connection.subscribe(self._topics.state)
            try:
                await asyncio.wait_for(connection.heard.get(), 2 * HEARTBEAT)
            except TimeoutError:
                return Finding(
                    "leader",
                    "warning",
                    f"Nothing came on {self._topics.state}. Start a coordinator, or check --fleet "
                    "and that an access rule lets this client read that topic.",
                )
        return Finding("leader", "ok", "The fleet has a leader.")
