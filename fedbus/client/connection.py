"""The options for reaching a fleet, and the shell that connects a role with them."""

import hashlib
import math
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fedbus.fleet.kit import Kit
from fedbus_broker.mqtt.address import Broker
from fedbus_broker.mqtt.quotas import Quotas, quotas_of
from fedbus_broker.security.acl import MemberRole, seat_id
from fedbus_broker.shell.shell import Shell
from fedbus_broker.shell.throttle import Throttle
from fedbus_broker.shell.workers import Workers
from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Machine
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer, RoleName, Topics


class Seat(NamedTuple):
    """The id and the certificate that one operator's command uses. `leave` frees them."""

    id: str
    connection: "ConnectionOptions"
    leave: Callable[[], None]
    role: RoleName = "operator"


@dataclass(frozen=True)
class ConnectionOptions:
    """The broker, fleet and credentials that a command connects with.

    Each field is the command-line option of that name. None means that it was not given, and then
    the kit's value or the default applies.
    """

    broker: str | None = field(default=None, repr=False)
    fleet: str | None = None
    topic_prefix: str | None = None
    keepalive: int = 30
    mqtt_version: str | None = None
    kit: Kit | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    insecure: bool = False
    client_id: str | None = None
    alpn: str | None = None
    proxy: str | None = field(default=None, repr=False)
    max_messages: float | None = None
    daily_bytes: int | None = None  # the agent's

    def __post_init__(self) -> None:
        _ = self.topics, self.endpoint  # so that a mistake shows before anything starts

    @property
    def fleet_name(self) -> str:
        return self.settle("fleet", self.fleet, "default")

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.fleet_name, self.settle("topic_prefix", self.topic_prefix, "fedbus"))

    @cached_property
    def endpoint(self) -> Broker:
        urls, files = "mqtt://127.0.0.1:1883", dict[str, Path]()
        if kit := self.kit:
            urls, files = kit.broker, {"ca": kit.ca, "cert": kit.certificate(), "key": kit.key}
        given = {"ca": self.ca, "cert": self.cert, "key": self.key}
        broker = Broker.parse(
            urls if self.broker is None else self.broker,
            keepalive=self.keepalive,
            version=self.mqtt_version,
            user=self.user,
            alpn=self.alpn,
            proxy=self.proxy,
            daily_bytes=self.daily_bytes,
            password=read_password(self.password, self.password_file),
            **files | {name: Path(file).expanduser() for name, file in given.items() if file},
        )
        for address in broker.addresses:
            if not (address.secure or address.loopback or self.insecure):
                raise FedbusError(
                    f"{address} is not encrypted, so others on the network could read and change "
                    "the model. Use mqtts:// or wss://, or add --insecure."
                )
        return broker

    def throttle(self, cap: float = math.inf, throughput: float | None = None) -> Throttle | None:
        """With a server's --max-rate and --max-throughput. None where nothing is limited."""
        known = quotas_of(self.endpoint.addresses[0])
        quotas = Quotas(self.max_messages or known.messages, throughput or known.throughput)
        return Throttle(self.topics, quotas, cap) if min(cap, *quotas) < math.inf else None

    def settle(self, name: str, given: str | None, default: str) -> str:
        """An option's value: the kit's if there is a kit, else the given one or the default."""
        if self.kit is None:
            return default if given is None else given
        fixed: str = getattr(self.kit, name)
        if given not in (None, fixed):
            flag = "--" + name.replace("_", "-")
            raise FedbusError(f"{flag} is {given!r}, but the kit is for {fixed!r}. Leave it out.")
        return fixed

    def require(self, *roles: MemberRole) -> None:
        """Refuses a kit for another role, whose messages the broker would silently drop."""
        if self.kit:
            self.kit.require(*roles)

    def seat(self) -> Seat:
        if self.kit is None:
            # The broker's rules bind the id in a topic to the login, so the audit can name it.
            user = self.endpoint.login(self.endpoint.addresses[0])[0]
            name, _, role = (user or "").rpartition("@")
            is_named = role in ("operator", "viewer") and re.fullmatch(limits.ID_PATTERN, name)
            id = name if is_named else secrets.token_hex(6)
            return Seat(id, self, lambda: None, _role_in_topics(role))
        self.require("operator", "viewer")
        number, lock = self.kit.take_seat()
        connection = replace(self, cert=self.kit.certificate(number))
        return Seat(
            seat_id(self.kit.id, number), connection, lock.close, _role_in_topics(self.kit.role)
        )

    def shell(
        self,
        roles: Sequence[Role],
        workers: Workers | None = None,
        patience: float | None = None,
        *,
        beside: Sequence[Machine] = (),
        throttle: Throttle | None = None,
    ) -> Shell:
        dotted = None if self.kit else dotted_name(self.topics, roles[0].me.id)
        return Shell(
            [*roles, *beside],
            replace(self.endpoint, dotted=(dotted, f"{self.topics.root}doctor"))
            if dotted
            else self.endpoint,
            client_id=self.client_id or self._client_id(roles[0].me),
            workers=workers,
            patience=patience,
            throttle=throttle or self.throttle(),
        )

    def _client_id(self, me: Peer) -> str:
        """Whoever connects with a client's id pushes it off the broker, so none can be guessed.

        A daemon's stays the same, so that after a restart it takes its old connection's place. A
        fleet's own broker needs none of this: it puts the login in the id's place.
        """
        plain, broker = plain_client_id(self.topics, *me), self.endpoint
        key, password = broker.key or broker.cert, broker.login(broker.addresses[0])[1]
        if self.kit is None and me.role in ("operator", "viewer"):
            return f"{plain}:{secrets.token_hex(6)}"
        if self.kit or not (key or password):
            return plain
        # Logs show the id, so it must not be a quick way to test guesses at a password.
        secret, rounds = (key.read_bytes(), 1) if key else (str(password).encode(), 100_000)
        return f"{plain}:{hashlib.pbkdf2_hmac('sha256', secret, plain.encode(), rounds, 6).hex()}"

    def environment(self) -> dict[str, str]:
        """The options as variables for a child daemon. Arguments would show others a password."""
        options = asdict(self) | {"kit": self.kit and self.kit.folder}
        given = {name: value for name, value in options.items() if value is not None}
        return {f"FEDBUS_{name.upper()}": str(value) for name, value in given.items()}


def plain_client_id(topics: Topics, role: str, id: str) -> str:
    """NATS refuses a dot. No part holds a colon or a tilde, so no two clients get the same id."""
    return f"{topics.root}{role}/{id}".replace("/", ":").replace(".", "~")


def _role_in_topics(role: str) -> RoleName:
    """A command is an operator, unless its kit or login is a viewer's."""
    return "viewer" if role == "viewer" else "operator"


def dotted_name(topics: Topics, id: str) -> str | None:
    """The first level of a member's topics that has a dot, which NATS may not pass on."""
    return next((name for name in (*topics.root.split("/"), id) if "." in name), None)


def read_password(password: str | None, file_name: Path | None, prefix: str = "") -> str | None:
    """`prefix` begins the names of the options, for the messages."""
    if file_name is None:
        return password
    if password is not None:
        raise FedbusError(
            f"There is both a password and a --{prefix}password-file. Give one of them."
        )
    path = Path(file_name).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            password = file.readline(65536).rstrip("\n")
    except OSError as error:
        raise FedbusError(f"Cannot read the password in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FedbusError(f"{path} is not UTF-8 text. Save the password in UTF-8.") from None
    if not password.strip():
        raise FedbusError(f"{path} has no password. Put it on the first line.")
    if password != password.strip():
        raise FedbusError(
            f"The password in {path} begins or ends with a space. Remove it, or if it is "
            f"meant, give the password in FEDBUS_{prefix.upper().replace('-', '_')}PASSWORD."
        )
    return password
