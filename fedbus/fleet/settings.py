"""fleet.toml: the settings that were given to `fleet init`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from fedbus.fleet.versioned_toml import read_versioned, versioned_text
from fedbus_broker.local.start import HOST
from fedbus_broker.mqtt.address import Address, Broker
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.topics import Topics
from fedbus_core.values import Id, Value

FILE = "fleet.toml"
HUB = "hub"


class Settings(Value):
    """A fleet's name, its broker's hosts and port, and how long its certificates last."""

    fleet: Id
    topic_prefix: str
    site: Id = HUB
    hosts: Annotated[tuple[str, ...], Field(min_length=1)]
    port: Annotated[int, Field(ge=1, le=65535)]
    days: Annotated[float, Field(gt=0)]  # of a daemon's certificate
    secure_only: bool = False  # copied into each kit for devices

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (file := folder / FILE).is_file():
            raise FedbusError(
                f"{folder} is no fleet folder: it has no {FILE}. "
                "Make one with `fedbus fleet init DIR --host NAME`."
            )
        settings = read_versioned(cls, file, cure="Correct that line.")
        return settings.model_copy(update={"hosts": check_hosts(settings.hosts)})

    def text(self) -> str:
        return versioned_text(
            self.model_dump(exclude=None if self.secure_only else {"secure_only"})
        )

    @property
    def topics(self) -> Topics:
        return Topics(self.fleet, self.topic_prefix)

    @property
    def url(self) -> str:
        return ",".join(Address("mqtts", host, self.port).origin for host in self.hosts)

    @property
    def interfaces(self) -> tuple[str, ...]:
        """Where to listen, if the hosts are all loopback. Empty stands for every interface."""
        if not all(address.loopback for address in Broker.parse(self.url).addresses):
            return ()
        addresses = (ip_address(HOST if host == "localhost" else host) for host in self.hosts)
        return tuple(map(str, dict.fromkeys(addresses)))

    @property
    def local(self) -> Address:
        """The broker's address as seen from its own machine."""
        return Address("mqtts", next(iter(self.interfaces), HOST), self.port)


def check_hosts(given: tuple[str, ...]) -> tuple[str, ...]:
    hosts = []
    for text in (name.strip() for names in given for name in names.split(",")):
        try:
            host = text.strip("[]").rstrip(".").encode("idna").decode().lower()
            if Address.parse(Address("mqtts", host, 1).origin).host != host or host == "0.0.0.0":
                raise ValueError
        except ValueError:
            raise FedbusError(
                f"--host {text!r} is no host. Give the name or the IP address at which devices "
                "reach the broker, with no scheme and no port."
            ) from None
        hosts.append(host)
    return tuple(dict.fromkeys(hosts))
