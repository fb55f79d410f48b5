"""The way to a fleet, as the shared options give it. It joins a role to the network."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from fedbus_broker.address import Broker
from fedbus_broker.shell import Shell
from fedbus_broker.workers import Workers
from fedbus_core.role import Role
from fedbus_core.topics import Topics


@dataclass(frozen=True)
class Link:
    """Each field is an option of that name. None is one that was not given."""

    broker: str | None = None
    fleet: str | None = None
    topic_prefix: str = "fedbus"
    keepalive: int = 30
    mqtt_version: str | None = None

    def __post_init__(self) -> None:
        _ = self.topics, self.endpoint  # so that a mistake shows before anything starts

    @property
    def fleet_name(self) -> str:
        return "default" if self.fleet is None else self.fleet

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.fleet_name, self.topic_prefix)

    @cached_property
    def endpoint(self) -> Broker:
        urls = "mqtt://127.0.0.1:1883" if self.broker is None else self.broker
        return Broker.parse(urls, keepalive=self.keepalive, version=self.mqtt_version)

    def shell(
        self, roles: Sequence[Role], workers: Workers | None = None, patience: float | None = None
    ) -> Shell:
        # No part may hold a colon, so no two fleets, roles or ids give the same client id.
        client_id = (self.topics.root + "/".join(roles[0].me)).replace("/", ":")
        return Shell(roles, self.endpoint, client_id=client_id, workers=workers, patience=patience)

    def environment(self) -> dict[str, str]:
        """For a child daemon. Any user could read a password on its command line."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {f"FEDBUS_{name.upper()}": str(value) for name, value in given.items()}
