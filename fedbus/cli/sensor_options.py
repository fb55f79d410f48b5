"""The options for the sensor broker, which `agent` and `doctor` share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus_broker.mqtt.address import Broker
    from fedbus_edge_client.sensors.filters import Filters

DEFAULT_BROKER = "mqtt://127.0.0.1:1883"


@dataclass(frozen=True)
class SensorOptions:
    """Each field is the option of that name. The fleet's own login is never used here."""

    record: list[str] | None = None
    predict: bool = False
    sensor_broker: str | None = field(default=None, repr=False)
    sensor_user: str | None = None
    sensor_password: str | None = field(default=None, repr=False)
    sensor_password_file: Path | None = None
    sensor_ca: Path | None = None
    sensor_cert: Path | None = None
    sensor_key: Path | None = None
    sensor_insecure: bool = False

    def __post_init__(self) -> None:
        if self.predict and not self.record:
            raise FedbusError("--predict needs readings. Name their topics with --record FILTER.")

    def filters(self, fleet: "ConnectionOptions") -> "Filters":
        from fedbus_edge_client.sensors.filters import Filters

        return Filters(self.record or (), fleet.topics)

    def broker(self, fleet: "ConnectionOptions") -> "Broker":
        from fedbus.client.connection import read_password
        from fedbus_broker.mqtt.address import Broker

        files = {"ca": self.sensor_ca, "cert": self.sensor_cert, "key": self.sensor_key}
        try:
            broker = Broker.parse(
                DEFAULT_BROKER if self.sensor_broker is None else self.sensor_broker,
                acknowledges_at_once=True,
                user=self.sensor_user,
                password=read_password(self.sensor_password, self.sensor_password_file, "sensor-"),
                **{name: file.expanduser() for name, file in files.items() if file},
            )
        except FedbusError as error:
            raise FedbusError(f"--sensor-broker: {error}") from None
        for address in broker.addresses:
            if not (address.secure or address.loopback or self.sensor_insecure):
                raise FedbusError(
                    f"{address} is not encrypted, so others on the network could read the login "
                    "and change readings. Use mqtts:// or wss://, or add --sensor-insecure."
                )
        (first, *_), own = broker.addresses, fleet.endpoint.addresses
        if self.predict and self.sensor_broker is None:
            if any(address.loopback and address.port == first.port for address in own):
                raise FedbusError(
                    f"The default sensor broker, {first}, is the fleet's broker too. To publish "
                    f"predictions there, say so with --sensor-broker {first}."
                )
        return broker
